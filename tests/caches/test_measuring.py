"""`compress` tests its cuts on the context."""

import math
from pydoc_data.topics import topics

import pytest
import torch

import attnhead_ext as ah
import caches
import models
from recall_questions import are_right, quizzes

IDS = models.batch("none", 120)["input_ids"]


@pytest.fixture(scope="module")
def gpt2():
    model, tokenizer = models.pretrained("distilbert/distilgpt2"), models.tokenizer(models.GPT2)
    quiz, other = quizzes("\n".join(topics.values()), tokenizer, 2, 400, seed=1)
    return model, ah.attach(model), quiz, other


def kept(cache, row=0):
    return torch.cat([x[row] for x in caches.held(cache)]).sum().item()


@torch.no_grad()
def test_the_default_keeps_the_answers_that_a_blind_cut_loses(gpt2):
    model, heads, quiz, _ = gpt2
    ids = torch.tensor([quiz.ids])
    full, chosen, blind = (heads.compress(ids, keep) for keep in (1, None, 0.08))
    assert chosen.nbytes < 0.85 * full.nbytes
    assert full.recall == chosen.recall == 1 > 0.8 > blind.recall
    expected = are_right(model, full, quiz.codes)
    assert are_right(model, chosen, quiz.codes) == expected != are_right(model, blind, quiz.codes)
    assert f"recall {blind.recall:.0%}" in repr(blind.copy())


def test_each_sequence_is_judged_by_itself(gpt2):
    _, heads, quiz, other = gpt2
    rows = [quiz.ids, other.ids[:250], other.ids[:9]]
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, -1, "left")
    both = heads.compress({"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()})
    alone = [kept(heads.compress(torch.tensor([x]))) for x in rows]
    assert [kept(both, row) for row in range(3)] == alone
    assert alone[0] < 72 * 400
    assert both.recall == 1


def test_a_model_that_recalls_nothing_keeps_everything(heads):
    cache = heads.compress(IDS)
    assert (cache.kept.min(), cache.recall) == (1, 1)
    assert 0 <= heads.compress(IDS, 0.25).recall < heads.compress(IDS, 1, dtype=torch.int8).recall
    assert heads.cache().recall is None


def test_where_no_probe_can_run(model):
    short = models.small("llama", max_position_embeddings=125)
    for heads, ids in ((ah.attach(model.model), IDS), (ah.attach(short), IDS)):
        assert heads.compress(ids).kept.min() == 1
        assert math.isnan(heads.compress(ids, 0.5).recall)
    assert ah.attach(model).compress(IDS[:, :1]).recall == 1

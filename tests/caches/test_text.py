"""A cache knows which tokens it holds, stores no others, and is the one that generate uses."""

import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import attnhead_ext as ah
import caches
import models

IDS = models.batch("none", 50)["input_ids"]
ANOTHER_TEXT = pytest.raises(ValueError, match="another text than the cache holds")


def written(model, cache, ids, **options):
    return model.generate(
        ids, past_key_values=cache, max_new_tokens=3, suppress_tokens=[0], **options
    )


@pytest.fixture(params=["compressed", "filled", "pickled", "cropped"])
def cache(request, model, heads):
    """It has seen the first 30 tokens of two sequences."""
    if request.param == "compressed":
        return heads.compress(IDS[:2, :30], 1)
    cache = heads.cache()
    with torch.no_grad():
        model(IDS[:2, :20], past_key_values=cache)
        if request.param == "cropped":
            model(IDS[1:, :15], past_key_values=cache)
            cache.crop(-15)
        model(input_ids=IDS[:2, 20:30], past_key_values=cache)
    return pickle.loads(pickle.dumps(cache)) if request.param == "pickled" else cache


def test_one_other_token_is_refused(model, cache):
    with ANOTHER_TEXT as raised:
        written(model, cache, IDS[:2].index_fill(1, torch.tensor(25), 1))
    assert "token 25 of sequence 0" in str(raised.value)
    assert torch.equal(written(model, cache, IDS[:2]), written(model, None, IDS[:2]))


def test_a_second_question_needs_a_copy(model, cache):
    answered = written(model, cache, torch.cat([IDS[:2, :30], IDS[:2, :4]], 1))
    with ANOTHER_TEXT:
        written(model, cache, IDS[:2])
    goes_on = torch.cat([answered, IDS[:2, :2]], 1)
    assert torch.equal(written(model, cache, goes_on), written(model, None, goes_on))


def test_rows_must_follow_their_own_sequence(model, cache):
    with ANOTHER_TEXT:
        written(model, cache, IDS[[0, 1, 0, 1]])
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        model(IDS[[0, 1, 0, 1], 30:], past_key_values=cache)
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        written(model, cache, IDS[[0, 1, 0, 1], 30:], attention_mask=torch.ones(4, 50).long())
    with pytest.raises(ValueError, match="attention_mask covers 25"):
        written(model, cache, IDS[:2, 30:], attention_mask=torch.ones(2, 45).long())
    (swapped := cache.copy()).batch_select_indices(torch.tensor([1, 0]))
    for own, ids in ((swapped, IDS[[1, 0]]), (cache, IDS[[0, 0, 1, 1]])):
        assert torch.equal(written(model, own, ids), written(model, None, ids))


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
@torch.no_grad()
def test_a_pickle_has_no_tokens_of_a_copy_or_that_were_taken_back(model, heads, dtype):
    def after(question):
        model(IDS[:, :21], past_key_values=(cache := heads.cache(dtype=dtype)))
        model(question, past_key_values=cache.copy())
        model(question[:, :5], past_key_values=cache)
        cache.crop(-5)
        opened = pickle.loads(pickle.dumps(cache))
        pages = [x for layer in opened.layers for x in layer.table.pool.pages if x is not None]
        return [opened._pieces, *pages]

    assert_close(after(IDS[:, 21:]), after(IDS.flip(0)[:, 21:]), rtol=0, atol=0)


def test_a_model_that_replaces_the_cache_is_refused():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model = models.small("phi3", original_max_position_embeddings=20, rope_parameters=rope)
    with pytest.raises(NotImplementedError, match="a cache of its own"):
        written(model, ah.attach(model).cache(), IDS[:, :19])


def test_guidance_may_run_the_model_without_the_cache(model, heads):
    found, usual = (written(model, x, IDS[:1], guidance_scale=2.0) for x in (heads.cache(), None))
    assert torch.equal(found, usual)


@torch.no_grad()
def test_it_answers_as_transformers_own_cache(model, heads):
    ours, theirs = heads.cache(), transformers.DynamicCache(config=model.config)
    assert (ours.is_initialized, [*ours]) == (theirs.is_initialized, [*theirs])
    for own in (ours, theirs):
        caches.in_steps(model, own, models.batch("none", 50), [20, 1])
    assert ours.is_initialized == theirs.is_initialized is True
    assert_close([*ours], [*theirs])
    with pytest.raises(NotImplementedError, match="have dropped tokens"):
        [*heads.compress(IDS, 0.5)]

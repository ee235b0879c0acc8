"""Which tokens are padding: stated, shown by a mask beyond doubt, or refused."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import attnhead_ext as ah
import models
from any_models import small_gpt, tokens

COUNT = 9
EYE = torch.eye(COUNT, dtype=torch.bool)
CAUSAL = torch.ones_like(EYE).tril()
RIGHT = torch.arange(COUNT) < torch.tensor([[COUNT], [6], [1]])
SIDES = {"right": RIGHT, "left": RIGHT.flip(1)}
UNSTATED = pytest.raises(NotImplementedError, match=r"heads\.padding")


class Masked(nn.Linear):
    def __init__(self, mask, attend=scaled_dot_product_attention):
        super().__init__(8, 24)
        self.mask, self.attend = mask, attend

    def forward(self, x):
        q, k, v = super().forward(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v, self.mask)


def keys(real):
    return real[:, None, None]


def bias(shown, amount):
    return torch.zeros(shown.shape).masked_fill(~shown, amount)


CLEAR = {
    "keys": keys,
    "causal": lambda real: keys(real) & CAUSAL,
    "keys and queries": lambda real: keys(real) & keys(real).mT,
    "a window": lambda real: keys(real) & CAUSAL.triu(-2),
    "-inf": lambda real: bias(keys(real) & CAUSAL, -torch.inf),
    "-10000": lambda real: bias(keys(real), -1e4),
}
UNCLEAR = {
    "with the diagonal": lambda real: keys(real) | EYE,
    "causal with the diagonal": lambda real: keys(real) & CAUSAL | EYE,
    "-100": lambda real: bias(keys(real), -100),
    "causal and -100": lambda real: bias(keys(real), -100) + bias(CAUSAL, -torch.inf),
    "-100 beside the diagonal": lambda real: bias(keys(real) | EYE, -100),
    "strictly causal": lambda real: keys(real) & CAUSAL.tril(-1),
    "with its rows open": lambda real: keys(real) | ~keys(real).mT,
    "causal with its rows open": lambda real: keys(real) & CAUSAL | ~keys(real).mT,
    "queries alone": lambda real: keys(real).mT.expand(-1, -1, -1, COUNT).clone(),
}
NO_PADDING = {
    "strictly causal": CAUSAL.tril(-1),
    "the first sees itself": CAUSAL.tril(-1) | (EYE & CAUSAL[0]),
    "no diagonal": ~EYE,
    "dilated": (torch.arange(COUNT)[:, None] - torch.arange(COUNT)) % 2 == 0,
    "packed": torch.block_diag(CAUSAL[:4, :4], CAUSAL[:5, :5]),
    "a prefix": CAUSAL | (torch.arange(COUNT) < 4),
    "ALiBi": -0.5 * (torch.arange(COUNT)[:, None] - torch.arange(COUNT)).abs(),
}


def counted(model):
    x = torch.randn(3, COUNT, 8)
    with ah.attach(model, x).record() as recording:
        model(x)
    return recording.stats("0.1").entropy.isfinite()


def sparse(mask):
    return ah.sparse_mask(lambda b, h, i, j: mask[b, 0, i, j], COUNT, COUNT, batch=3)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("form", CLEAR)
def test_a_mask_that_hides_padding_from_every_query(form, side):
    assert torch.equal(counted(Masked(CLEAR[form](SIDES[side]))), SIDES[side])


@pytest.mark.parametrize("form", NO_PADDING)
def test_a_real_query_is_never_dropped(form):
    assert counted(Masked(NO_PADDING[form])).all()


@pytest.mark.parametrize("side", SIDES)
def test_sparse_masks(side):
    real = SIDES[side]
    assert torch.equal(counted(Masked(sparse(CLEAR["causal"](real)), ah.attention)), real)
    assert counted(Masked(sparse(CAUSAL.tril(-1).expand(3, 1, -1, -1)), ah.attention)).all()
    with UNSTATED:
        counted(Masked(sparse(UNCLEAR["causal with the diagonal"](real)), ah.attention))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("form", UNCLEAR)
def test_what_depends_on_an_unclear_mask_is_refused_until_padding_is_stated(form, side):
    real, x = SIDES[side], torch.randn(3, COUNT, 8)
    heads = ah.attach(model := Masked(UNCLEAR[form](real)), x)
    plain = model(x)
    with heads.ablate("0.0"), heads.ablate("0.1", "patch", source=x):
        assert_close(model(x)[:, 1], plain[:, 1])
    with UNSTATED:
        counted(model)
    with UNSTATED:
        heads.ablate("0.0", "mean", source=x)
    with UNSTATED, heads.ablate("0.0", positions=[-1]):
        model(x)
    with heads.padding(~real):
        assert torch.equal(counted(model), real)
        with heads.ablate("0.0", "mean", source=x):
            assert_close(model(x)[0, 0, 0], plain[:, 0][real].mean(0))


def test_key_padding_mask_states_it_whatever_the_other_mask():
    module, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, COUNT, 8)
    heads = ah.attach(module)
    for padding, mask in ((~RIGHT, ~CAUSAL.tril(-1)), (bias(RIGHT, -100), None)):
        with heads.record() as recording:
            module(x, x, x, key_padding_mask=padding, attn_mask=mask)
        assert torch.equal(recording.stats("0.0").entropy.isfinite(), RIGHT)


def test_a_function_of_the_arguments_serves_the_source_too():
    model, padded = small_gpt(), models.batch("right")["input_ids"]
    heads, alone = ah.attach(model, tokens()), padded[1:2, :9]
    with heads.ablate("1.1", "mean", source=alone), heads.record() as expected:
        model(alone)
    with (
        heads.padding(lambda tokens: tokens == 0),
        heads.ablate("1.1", "mean", source=padded[1:2, :11]),
        heads.record() as found,
    ):
        model(padded[1:2])
    assert_close(found.summary().entropy, expected.summary().entropy)


@pytest.mark.parametrize("kind", ["own", "llama"])
def test_every_tool_follows_a_function(kind):
    def results(ids):
        with heads.ablate("0.1", "mean", source=ids):
            effects = heads.effects(ids, ids.where(ids < 50, 7), metric, positions=[-1])
            return [effects + 0, heads.importance(ids) + 0, heads.scan().entropy + 0]

    def metric(outputs, _):
        return getattr(outputs, "logits", outputs)[:, 8, 3]

    padded = models.batch("right")["input_ids"][1:2]
    heads = ah.attach(small_gpt() if kind == "own" else models.small(kind), tokens())
    with heads.padding(lambda ids, *_, **__: ids == 0):
        found = results(padded)
    assert_close(found, results(padded[:, :9]), rtol=0, atol=2e-5)


def test_a_statement_reaches_other_views_and_a_threads_own_comes_first():
    model, entered, has_run = small_gpt(), threading.Event(), threading.Event()
    heads = ah.attach(model, tokens(COUNT))
    part = ah.attach(model.blocks[1], torch.randn(3, COUNT, 48))

    def elsewhere():
        with heads.padding(False):
            entered.set(), has_run.wait(60)

    with heads.padding(~RIGHT), part.record() as recording:
        (thread := threading.Thread(target=elsewhere)).start(), entered.wait(60)
        model(tokens(COUNT))
        has_run.set(), thread.join()
    assert torch.equal(recording.stats("0.0").entropy.isfinite(), RIGHT)
    with pytest.raises(ValueError, match="the key 'encoder'"), heads.padding({"encoder": False}):
        pass


def test_each_side_of_an_encoder_decoder():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    example = torch.randn(3, COUNT, 8), torch.randn(3, 5, 8), None, ~CAUSAL[:5, :5]
    heads = ah.attach(model, example)
    with heads.padding({"encoder": ~RIGHT, "decoder": ~RIGHT[:, :5]}), heads.record() as recording:
        model(*example)
    for layer, real in enumerate((RIGHT, RIGHT[:, :5], RIGHT[:, :5])):
        assert torch.equal(recording.stats(f"{layer}.0").entropy.isfinite(), real)
    with (
        heads.padding({"encoder": ~RIGHT}),
        heads.ablate("2.0", site="v", positions=[-1]),
        heads.record(activations="2.0") as recording,
    ):
        model(*example)
    assert (recording.activation("2.0", "v") == 0).all(2).nonzero()[:, 1].tolist() == [8, 5, 0]
    with pytest.raises(ValueError, match="give a dict"), heads.padding(~RIGHT), heads.record():
        model(*example)


def test_a_transformers_model_with_its_callers_own_mask():
    model, given = models.small("llama"), models.batch("right", COUNT)
    heads, real = ah.attach(model), given["attention_mask"].bool()
    with heads.record() as recording:
        model(given["input_ids"], attention_mask=keys(real) & CAUSAL | EYE)
    with UNSTATED:
        recording.summary()
    with heads.padding(~real), heads.record() as recording:
        model(given["input_ids"], attention_mask=keys(real) & CAUSAL | EYE)
    assert torch.equal(recording.stats("0.0").entropy.isfinite(), real)


@pytest.mark.parametrize(
    "padding", [RIGHT.long(), RIGHT[0], True, None, {"cross": False}], ids=range(5)
)
def test_bad_statements(padding):
    heads = ah.attach(nn.MultiheadAttention(8, 2))
    with pytest.raises((TypeError, ValueError), match="padding"), heads.padding(padding):
        pass

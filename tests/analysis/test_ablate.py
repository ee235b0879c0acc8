"""Ablation and importance, against hooks on eager attention's output projection."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import cross_entropy

import attnhead_ext as ah
import models
from models import assert_near

PROJECTIONS = ("attn.c_proj", "o_proj", "attention.output.dense", "out_lin")


@contextmanager
def editing(model, edit):
    """edit(layer, [batch, tokens, heads, dim]) returns the heads' outputs."""
    found = [module for path, module in model.named_modules() if path.endswith(PROJECTIONS)]
    hooks = [
        module.register_forward_pre_hook(
            lambda _, given, layer=layer: edit(layer, given[0].unflatten(-1, (6, -1))).flatten(-2)
        )
        for layer, module in enumerate(found)
    ]
    yield
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("mode", ["zero", "mean", "patch"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
@torch.no_grad()
def test_modes(kind, mode):
    ours, eager, given = models.small(kind), models.small(kind), models.batch("right")
    source = given | {"input_ids": given["input_ids"].flip(0, 1)}
    real, chosen, seen = given["attention_mask"].bool(), {0: [1], 2: [0, 5]}, {}
    with editing(eager, seen.setdefault):
        eager(**source)

    def edit(layer, out):
        out, own = out.clone(), chosen.get(layer, [])
        values = {"zero": 0 * out, "mean": seen[layer][real].mean(0), "patch": seen[layer]}
        out[:, :, own] = values[mode][..., own, :]
        return out

    plain = models.real_logits(eager, given)
    with editing(eager, edit):
        expected = models.real_logits(eager, given)
    source = None if mode == "zero" else source
    with ah.attach(ours).ablate(["2.5", "0.1", "2.0"], mode, source=source):
        assert_near(models.real_logits(ours, given), expected)
    assert_near(models.real_logits(ours, given), plain)
    assert not torch.allclose(plain, expected, atol=1e-2)


def test_a_patch_follows_generation_as_far_as_its_source_goes():
    model, ids = models.small("llama"), models.batch()["input_ids"]
    heads = ah.attach(model)
    with heads.ablate(heads.names[:9], "patch", source=ids[:1]):
        cached, plain = (
            model.generate(ids[:, :5], max_new_tokens=10, use_cache=x) for x in (True, False)
        )
    assert torch.equal(cached, plain)
    with pytest.raises(ValueError, match="1 sequences of 14 tokens, which do not cover"):  # noqa: SIM117
        with heads.ablate("0.0", "patch", source=ids[:1]):
            model(cached)
    model(cached)  # the hook left with the error


def test_random_heads_are_seeded_and_leave_the_others_out():
    heads = ah.attach(models.small("gpt2"))
    assert heads.random(5) == heads.random(5) != heads.random(5, seed=1)
    assert heads.random(15, exclude=heads.names[:3]) == heads.names[3:]
    with pytest.raises(ValueError, match="count is 18, and must be from 0 to the 17"):
        heads.random(18, exclude="0.0")


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "bert", "distilbert"])
def test_importance_is_the_mean_over_examples_alone(kind):
    model, given, expected = models.small(kind), models.batch("right"), torch.zeros(3, 6)
    real = given["attention_mask"].bool()
    if kind == "bert":
        given["labels"] = given["input_ids"].where(real, -100)
    if kind == "distilbert":
        given["labels"] = torch.tensor([1, 0, 1])
    for row, own in enumerate(real):
        gates, ids = torch.ones(3, 6, 1, requires_grad=True), given["input_ids"][row, own][None]
        labels = given["labels"][row, None] if kind == "distilbert" else ids
        with editing(model, lambda layer, out, gates=gates: out * gates[layer]):
            (grad,) = torch.autograd.grad(model(ids, labels=labels).loss, gates)
        expected += grad[..., 0].abs() / 3

    heads = ah.attach(model.train())
    pieces = [{name: x[rows] for name, x in given.items()} for rows in (slice(1), slice(1, 3))]
    with torch.no_grad():
        assert_near(heads.importance(given), expected)
    assert_near(heads.importance(iter(pieces)), expected)
    assert_near(heads.importance(given, normalize=True), expected / expected.norm(dim=1)[:, None])
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_importance_under_the_callers_loss():
    model = models.small("vit")
    heads, given = ah.attach(model), models.inputs(model)
    labels = torch.tensor([0, 1, 1])

    def loss(outputs, _):
        return cross_entropy(outputs.logits, labels, reduction="none")

    assert_near(heads.importance(given, loss=loss), heads.importance(given | {"labels": labels}))
    with pytest.raises(ValueError, match="one number for each of the 3 examples"):
        heads.importance(given, loss=lambda *x: loss(*x).mean())
    with pytest.raises(ValueError, match="no `labels`"):
        heads.importance(given)

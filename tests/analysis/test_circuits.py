"""Circuits against what the models compute."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
import models
from attnhead_ext.hf._families import family_of
from models import assert_near


def without_biases(kind):
    model = models.small(kind)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return model


@pytest.mark.parametrize("kind", ["gpt2", "bert", "distilbert", "vit", "llama", "gemma2"])
@torch.no_grad()
def test_circuits_explain_a_head_from_the_stream_before_its_norm(kind):
    model, seen = without_biases(kind), {}
    heads = ah.attach(model)
    heads.prune([f"1.{head}" for head in (0, 1, 2, 3, 5)])
    family = family_of(model, [], "")
    blocks = [model.get_submodule(x.removesuffix(f".{family.attention}")) for x in heads.layers]
    norm = blocks[0 if family.first_norm else 1].get_submodule(family.norm)
    norm.register_forward_pre_hook(lambda _, given: seen.update(x=given[0]))
    projection = blocks[1].get_submodule(family.out)
    projection.register_forward_hook(lambda *call: seen.update(out=call[2]))
    with heads.record("1.4") as recording:
        model(**models.inputs(model))

    x, out, pattern = seen["x"], seen["out"], recording.pattern("1.4")
    if family.rotary:
        x = x / x.square().mean(-1, keepdim=True).sqrt()
        assert "rotary" in repr(heads.qk_circuit("1.4"))
        assert "rotary" in str(heads.composition("1.4", "k"))
        assert "rotary" not in str(heads.composition("1.4", "v"))
    else:
        x, out = x / x.std(-1, correction=0, keepdim=True), out - out.mean(-1, keepdim=True)
        scores = x @ heads.qk_circuit("1.4").full() @ x.mT / 8**0.5
        assert_near(ah.masked_softmax(scores, causal=kind == "gpt2"), pattern, 1e-3)
    if family.out_norm:
        out = out * (1 + blocks[1].get_submodule(family.out_norm).weight)
    assert_near(pattern @ x @ heads.ov_circuit("1.4").full(), out, 1e-3)


@pytest.mark.parametrize("kind", ["q", "k", "v"])
def test_composition_is_that_of_the_full_matrices(kind):
    heads = ah.attach(models.small("llama"))
    heads.prune([f"0.{head}" for head in range(6)] + ["1.0"])
    qk, writes = heads.qk_circuit("2.1").full(), heads.ov_circuit("1.3").full()
    reads = {"q": qk, "k": qk.T, "v": heads.ov_circuit("2.1").full()}[kind]
    table = heads.composition("2.1", kind)
    assert_close(table["1.3"], (writes @ reads).norm() / (writes.norm() * reads.norm()))
    assert sorted(table.top(99)) == [f"1.{head}" for head in range(1, 6)]
    assert table.nanmean() == pytest.approx(table.chance, rel=0.15)


def test_copying_is_that_of_the_full_matrix():
    heads = ah.attach(model := models.small("llama"))
    W_U = (model.lm_head.weight * model.model.norm.weight).T
    full = model.model.embed_tokens.weight @ heads.ov_circuit("1.3").full() @ W_U
    eigenvalues = torch.linalg.eigvals((full - full.mean(1, keepdim=True)).detach().double())
    expected = eigenvalues.sum().real / eigenvalues.abs().sum()
    assert heads.copying()["1.3"].item() == pytest.approx(expected.item(), abs=1e-4)

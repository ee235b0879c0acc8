"""Circuits against what the models compute."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
import models
from models import assert_near


def without_biases(kind):
    model = models.small(kind, **{"clip_qkv": None} if kind == "olmo" else {})
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return model


def centres(norm):
    return "LayerNorm" in type(norm).__name__ and "T5" not in type(norm).__name__


def normalized(x, norm):
    x = x - x.mean(-1, keepdim=True) * centres(norm)
    return x / x.square().mean(-1, keepdim=True).sqrt()


LLAMA = ("model.layers.1.input_layernorm", "model.layers.1.self_attn.o_proj")
GEMMA = (*LLAMA, "model.layers.1.post_attention_layernorm.weight")
# In layer 1: the norm that it reads through, its output projection, and any gain after that.
PARTS = {
    "gpt2": ("transformer.h.1.ln_1", "transformer.h.1.attn.c_proj"),
    "bert": (
        "bert.encoder.layer.0.output.LayerNorm",
        "bert.encoder.layer.1.attention.output.dense",
    ),
    "distilbert": (
        "distilbert.transformer.layer.0.output_layer_norm",
        "distilbert.transformer.layer.1.attention.out_lin",
    ),
    "vit": ("vit.layers.1.layernorm_before", "vit.layers.1.attention.o_proj"),
    "dinov2": (
        "dinov2.encoder.layer.1.norm1",
        "dinov2.encoder.layer.1.attention.o_proj",
        "dinov2.encoder.layer.1.layer_scale1.lambda1",
    ),
    "clip": (
        "text_model.encoder.layers.1.layer_norm1",
        "text_model.encoder.layers.1.self_attn.out_proj",
    ),
    "gpt_neox": ("gpt_neox.layers.1.input_layernorm", "gpt_neox.layers.1.attention.dense"),
    **dict.fromkeys(("llama", "phi3", "olmo"), LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), GEMMA),
}


@pytest.mark.parametrize("kind", PARTS)
@torch.no_grad()
def test_circuits_explain_a_head_from_the_stream_before_its_norm(kind):
    model, seen = without_biases(kind), {}
    heads = ah.attach(model)
    heads.prune([f"1.{head}" for head in (0, 1, 2, 3, 5)])
    norm, projection = map(model.get_submodule, PARTS[kind][:2])
    norm.register_forward_pre_hook(lambda _, given: seen.update(x=given[0]))
    projection.register_forward_hook(lambda *call: seen.update(out=call[2]))
    with heads.record("1.4") as recording:
        model(**models.inputs(model))

    x, out, pattern = seen["x"], seen["out"], recording.pattern("1.4")
    for gain in map(model.get_parameter, PARTS[kind][2:]):
        out = out * (gain + kind.startswith("gemma"))
    x, out = normalized(x, norm), out - out.mean(-1, keepdim=True) * centres(norm)
    if hasattr(model.base_model, "rotary_emb"):
        assert "rotary" in repr(heads.qk_circuit("1.4"))
        assert "rotary" in str(heads.composition("1.4", "k"))
        assert "rotary" not in str(heads.composition("1.4", "v"))
    else:
        scores = x @ heads.qk_circuit("1.4").full() @ x.mT / 8**0.5
        assert_near(ah.masked_softmax(scores, causal=heads.kinds[1] == "decoder"), pattern, 1e-3)
    assert_near(pattern @ x @ heads.ov_circuit("1.4").full(), out, 1e-3)


@pytest.mark.parametrize(
    ("kind", "layer", "of_queries", "of_keys", "out"),
    [
        ("t5", 6, "decoder.block.1.layer.1.layer_norm", "encoder.final_layer_norm", "o"),
        (
            "whisper",
            6,
            "decoder.layers.1.encoder_attn_layer_norm",
            "encoder.layer_norm",
            "out_proj",
        ),
        (
            "bart",
            6,
            "decoder.layers.1.self_attn_layer_norm",
            "encoder.layers.2.final_layer_norm",
            "out_proj",
        ),
        ("bart", 5, "decoder.layers.0.final_layer_norm", None, "out_proj"),
        ("bart", 3, "decoder.layernorm_embedding", None, "out_proj"),
    ],
)
@torch.no_grad()
def test_circuits_of_an_encoder_and_a_decoder(kind, layer, of_queries, of_keys, out):
    heads, seen, name = ah.attach(model := without_biases(kind)), {}, f"{layer}.4"
    heads.prune([f"{layer}.{head}" for head in (0, 1, 2, 3, 5)])
    norms = [model.base_model.get_submodule(x) for x in (of_queries, of_keys or of_queries)]
    for norm in norms:
        norm.register_forward_pre_hook(lambda norm, given: seen.update({norm: given[0]}))
    projection = model.get_submodule(f"{heads.layers[layer]}.{out}")
    projection.register_forward_hook(lambda *call: seen.update(out=call[2]))
    with heads.record(name) as recording:
        model(**models.inputs(model))

    (x, y), pattern = (normalized(seen[norm], norm) for norm in norms), recording.pattern(name)
    written = seen["out"] - seen["out"].mean(-1, keepdim=True) * centres(norms[0])
    scores = x @ heads.qk_circuit(name).full() @ y.mT / (1 if kind == "t5" else 8**0.5)
    assert_near(ah.masked_softmax(scores, causal=of_keys is None), pattern, 2e-3)
    assert_near(pattern @ y @ heads.ov_circuit(name).full(), written, 1e-3)
    for site in "qk":
        earlier = range(3) if site == "k" and of_keys else range(3, layer)
        assert {int(x[0]) for x in heads.composition(name, site).top(99)} == set(earlier)
    attribution = heads.logit_attribution(models.inputs(model), 0).nan_to_num(1)
    assert (attribution != 0).all(1).tolist() == [False] * 3 + [True] * 6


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

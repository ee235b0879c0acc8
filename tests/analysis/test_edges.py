"""Edges and logit attribution, against gradients through runs in which all else is held."""

import pytest
import torch
from matplotlib import pyplot
from torch import nn

import attnhead_ext as ah
import models
from hooked import Pair, all_but, in_turn, metric, replacing
from models import assert_near

each_family = pytest.mark.parametrize(
    "kind",
    [
        *models.DECODERS,
        "phi3",
        "olmo",
        "gemma3_text",
        "gpt_neox",
        "bert",
        "distilbert",
        "vit",
        "dinov2",
        "olmo2",
    ],
)


def gated(pair, gates, changes):
    """The outputs and values when each head adds its gate times its change, and no more."""
    with pair.with_mlps_held():
        with torch.no_grad():
            _, own = pair.run(pair.inputs)

        def add(layer, depth, site, x):
            return x + gates[layer] * changes[layer, depth, site] if site == "out" else x

        return pair.run(pair.inputs, in_turn(replacing(all_but(), "out", own), add))


def new_gates():
    return torch.zeros(3, 6, 1, dtype=torch.float64, requires_grad=True)


@each_family
def test_edges(kind):
    pair, gates = Pair(kind, "left"), new_gates()
    with torch.no_grad():
        source, own = (pair.run(x)[1] for x in (pair.source, pair.inputs))
    _, noted = gated(pair, gates, {place: source[place] - own[place] for place in own})
    edges = pair.heads.edges(pair.inputs, pair.source, metric)
    assert list(edges.columns) == ["sender", "receiver", "site", "effect"]
    assert len(edges) == 3 * 6 * (6 + 12)
    assert edges.effect.abs().is_monotonic_decreasing
    found = edges.set_index(["receiver", "site", "sender"]).effect
    for layer, head in [(1, 1), (2, 5)]:
        for site in "qkv":
            score = pair.score(replacing({(layer, head)}, site, noted))
            expected = torch.autograd.grad(score, gates, retain_graph=True)[0][:layer].flatten()
            senders = pair.heads.names[: 6 * layer]
            assert_near(
                torch.tensor(
                    [found[f"{layer}.{head}", site, x] for x in senders], dtype=torch.float64
                ),
                expected,
                1e-4,
            )


def test_integrated_edges_near_the_gradient_for_a_near_source():
    pair = Pair("vit")
    pixels = pair.inputs["pixel_values"], pair.source["pixel_values"]

    def distance(share):
        first, second = (
            pair.heads.edges(pixels[0], torch.lerp(*pixels, share), metric, method=x)
            .set_index(["sender", "receiver", "site"])
            .effect
            for x in ("gradient", "integrated")
        )
        return (first - second).abs().max() / first.abs().max()

    assert distance(0.001) < 0.01 < distance(1)


def test_pruned_heads_have_no_edges_and_no_attribution():
    pair, gone = Pair("llama"), ["0.1", "2.3", *(f"1.{head}" for head in range(6))]

    def measured():
        edges = pair.heads.edges(pair.inputs, pair.source, metric)
        return edges.set_index(["sender", "receiver", "site"]).effect, pair.heads.logit_attribution(
            pair.inputs, 5
        )

    with pair.heads.ablate(gone):
        edges, table = measured()
    pair.heads.prune(gone)
    fewer, of_fewer = measured()
    assert len(fewer) == 3 * 5 * 5
    assert edges.sub(fewer, fill_value=0).abs().max() < 1e-5 * edges.abs().max()
    assert_near(of_fewer.nan_to_num(0), table + 0)


def hold_the_scale(norm, given, out):
    is_olmos = type(norm).__name__ == "OlmoLayerNorm"
    x = given[0] - given[0].mean(-1, keepdim=True) * (is_olmos or isinstance(norm, nn.LayerNorm))
    epsilon = 1e-5 if is_olmos else getattr(norm, "eps", None) or norm.variance_epsilon
    size = (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
    bias = getattr(norm, "bias", 0)
    return (out - bias) * size / size.detach() + bias


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_logit_attribution(kind, side):
    pair, gates, rows = Pair(kind, side), new_gates(), torch.arange(3)
    tokens, against = torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0])
    pair.plain.config.final_logit_softcapping = None
    for module in pair.plain.base_model.modules():
        if type(module).__name__.endswith("Norm"):
            module.register_forward_hook(hold_the_scale)
    with torch.no_grad():
        _, own = pair.run(pair.inputs)
    logits = gated(pair, gates, own)[0].logits
    logits = logits if logits.ndim == 2 else logits[rows, pair.real.cumsum(1).argmax(1)]
    (logits[rows, tokens] - logits[rows, against]).mean().backward()
    assert_near(
        pair.heads.logit_attribution(pair.inputs, tokens, against), gates.grad[..., 0].float(), 1e-4
    )


@pytest.mark.parametrize(("kind", "last_norm"), [("gpt2", "ln_f"), ("llama", "norm")])
@torch.no_grad()
def test_with_embeddings_mlps_and_biases_they_sum_to_the_logit(kind, last_norm):
    model, ids, parts, streams = (
        models.small(kind, dtype=torch.float64),
        models.batch()["input_ids"][:1],
        [],
        [],
    )
    table, norm = (
        ah.attach(model).logit_attribution(ids, [7]),
        model.base_model.get_submodule(last_norm),
    )
    for path, module in model.base_model.named_modules():
        if path.endswith(("wte", "wpe", "embed_tokens", ".mlp")):
            module.register_forward_hook(lambda _, __, out: parts.append(out[0, -1]))
        if path.endswith("attn.c_proj"):
            parts.append(module.bias)
    norm.register_forward_pre_hook(lambda _, given: streams.append(given[0][0, -1]))
    logit = model(ids).logits[0, -1, 7]
    rest, whole = (x - x.mean() * (kind == "gpt2") for x in (sum(parts), streams[0]))
    rest = (
        rest
        / (whole.square().mean() + 1e-5 if kind == "gpt2" else whole.square().mean() + 1e-6).sqrt()
    )
    of_the_rest = model.lm_head(rest * norm.weight + getattr(norm, "bias", 0))[7]
    assert (table.sum() + of_the_rest).item() == pytest.approx(logit.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], "must have 3 ids"),
        (97, "outside"),
        (-1, "outside"),
        (" Anna", "ids"),
        ([1.0] * 3, "integers"),
    ],
)
def test_bad_tokens(tokens, message):
    pair = Pair("llama")
    with pytest.raises((ValueError, TypeError), match=message):
        pair.heads.logit_attribution(pair.inputs, tokens)


def test_inputs_from_inference_mode():
    heads = Pair("llama").heads
    expected = heads.logit_attribution(models.batch(), [1, 2, 3])
    with torch.inference_mode():
        assert_near(heads.logit_attribution(models.batch(), torch.tensor([1, 2, 3])), expected)


def test_pictures(tmp_path):
    pair = Pair("llama")
    pair.heads.prune("1.1")
    signed = pair.heads.effects(pair.inputs, pair.source, metric)
    image, limit = signed.plot().images[0], signed.nan_to_num(0).abs().max().item()
    assert (image.get_clim(), image.get_cmap().name) == ((-limit, limit), "RdBu_r")
    assert image.get_array().mask.sum() == 1
    assert pair.heads.scan(length=5).entropy.plot().images[0].get_cmap().name == "viridis"

    edges = pair.heads.edges(pair.inputs, pair.source, metric)
    axes = pair.heads.plot_edges(edges, 7)
    axes.figure.savefig(tmp_path / "edges.png")
    names = [x.get_text() for x in axes.texts]
    assert names.count("") == 7  # the arrows
    assert set(names) - {""} == {*edges.sender[:7], *edges.receiver[:7]}
    pyplot.close("all")

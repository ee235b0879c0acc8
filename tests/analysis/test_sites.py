"""Ablating and recording any site of a head, against plain hooks."""

import pytest
import torch

import any_models
import attnhead_ext as ah
import models
from hooked import SITES, Pair, at_indices, in_turn, metric, replacing
from models import assert_near
from targets import LargestTensor

NAMES, HEADS = ["0.1", "1.4", "1.5"], {(0, 1), (1, 4), (1, 5)}
each_site = pytest.mark.parametrize("site", SITES)


def assert_same(pair, edit):
    """Inside a block: the metric and a gradient."""
    scores = metric(pair.model(**pair.inputs), pair.inputs).mean(), pair.score(edit)
    weights = (x.get_input_embeddings().weight for x in (pair.model, pair.plain))
    assert_near(*scores, share=1e-6)
    assert_near(*(torch.autograd.grad(*x)[0] for x in zip(scores, weights, strict=True)))
    assert not torch.isclose(scores[0], pair.score(), rtol=1e-5)


@each_site
@pytest.mark.parametrize("mode", ["zero", "mean", "patch"])
@pytest.mark.parametrize("positions", [None, [2, -1, 6], slice(-6, None, 2)], ids=str)
@pytest.mark.parametrize(
    ("kind", "side"), [("gpt2", "right"), ("gemma2", "left"), ("bert", "none")]
)
def test_each_site_and_mode(kind, side, site, mode, positions):
    pair = Pair(kind, "none" if (site, mode) == ("pattern", "mean") else side)
    pair.source["input_ids"] = pair.source["input_ids"].flip(0, 1)
    with torch.no_grad():
        _, values = pair.run(pair.source)
    if mode == "mean":
        values = {
            x: own.mean(0) if site == "pattern" else own[pair.real].mean(0)
            for x, own in values.items()
        }
    tokens = None if positions is None else at_indices(pair.real, positions)
    source = None if mode == "zero" else pair.source
    with pair.heads.ablate(NAMES, mode, source=source, site=site, positions=positions):
        assert_same(
            pair, replacing(HEADS, site, torch.zeros_like if mode == "zero" else values, tokens)
        )


@pytest.mark.parametrize("order", [SITES, SITES[::-1]], ids=["forwards", "backwards"])
def test_no_block_undoes_another(order):
    pair = Pair("llama")
    tokens = {site: at_indices(pair.real, [3 + index]) for index, site in enumerate(SITES)}
    edit = in_turn(*(replacing(HEADS, x, torch.zeros_like, tokens[x]) for x in SITES))
    first, second, third, fourth, fifth = (
        pair.heads.ablate(NAMES, site=site, positions=tokens[site]) for site in order
    )
    with (
        first,
        second,
        pair.heads.record("1.4", activations="1.4") as recording,
        third,
        fourth,
        fifth,
    ):
        assert_same(pair, edit)
        shown = pair.model(**pair.inputs, output_attentions=True).attentions[1]
    _, seen = pair.run(pair.inputs, edit)
    assert_near(shown, seen[1, 0, "pattern"].transpose(1, 2))
    for site in SITES:
        found = recording.pattern("1.4") if site == "pattern" else recording.activation("1.4", site)
        assert_near(found, seen[1, 0, site][:, :, 4])


@each_site
@pytest.mark.parametrize("positions", [[1, -1], slice(4, None)], ids=str)
@pytest.mark.parametrize("cache", ["dynamic", "static", "ours"])
@torch.no_grad()
def test_in_generation_positions_are_the_prompts(site, positions, cache):
    pair = Pair("mistral", "left")
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    options |= (
        {"past_key_values": pair.heads.cache()}
        if cache == "ours"
        else {"cache_implementation": cache}
    )
    with (
        pair.heads.ablate(NAMES, site=site, positions=positions),
        pair.heads.record(activations=NAMES) as recording,
    ):
        found = pair.model.generate(**pair.inputs, **options)
    real = torch.nn.functional.pad(pair.real, (0, 6), value=True)
    tokens = torch.nn.functional.pad(
        at_indices(pair.real, positions), (0, 6), value=isinstance(positions, slice)
    )
    given = {
        "input_ids": found.sequences[:, :-1],
        "attention_mask": real,
        "position_ids": (real.cumsum(1) - 1).clamp(min=0),
    }
    expected, seen = pair.run(given, replacing(HEADS, site, torch.zeros_like, tokens))
    assert_near(torch.stack(found.logits, 1).double(), expected.logits[:, 13:])
    for own in ("q", "k", "v", "out"):
        assert_near(recording.activation("1.5", own)[real], seen[1, 0, own][:, :, 5][real])


@each_site
@torch.no_grad()
def test_a_patch_of_the_prompt_lasts_through_beam_search(site):
    pair = Pair("mistral")
    ids, source = pair.inputs["input_ids"][:1], pair.source["input_ids"][:1]
    with pair.heads.ablate(NAMES, "patch", source=source, site=site, positions=[7, 9]):
        cached, again = (
            pair.model.generate(
                ids,
                max_new_tokens=5,
                num_beams=2,
                use_cache=x,
                output_logits=True,
                return_dict_in_generate=True,
            )
            for x in (True, False)
        )
    assert_near(torch.stack(cached.logits), torch.stack(again.logits))


@each_site
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_backward_after_the_block(site, reentrant):
    model, ids, steps = any_models.small_gpt(), any_models.tokens(), []
    heads = ah.attach(model, ids)
    for model.reentrant in (None, reentrant):
        with heads.ablate(NAMES, "patch", source=ids.flip(1), site=site, positions=slice(3, 9)):
            logits = model(ids)
        model.zero_grad()
        logits.square().sum().backward()
        steps.append(model.embed.weight.grad)
    assert_near(*steps)


@each_site
def test_pruned_groups_and_packed_rows(site):
    whole, pair = Pair("llama"), Pair("llama")
    pair.heads.prune(["0.0", "1.3"])
    ids, positions = (
        pair.inputs["input_ids"][:1],
        torch.cat([torch.arange(5), torch.arange(9)])[None],
    )
    with pair.heads.ablate(NAMES, site=site, positions=positions == 2):
        found = pair.model(ids, position_ids=positions, use_cache=False).logits
    with whole.heads.ablate(["0.0", "1.3"]), whole.heads.ablate(NAMES, site=site, positions=[2]):
        assert_near(found, torch.cat([whole.model(x).logits for x in ids.split([5, 9], 1)], 1))


@each_site
@torch.no_grad()
def test_cross_attention_has_the_encoders_keys(site):
    pair = Pair("t5", "right")
    layer = pair.heads.kinds.index("cross")
    real = pair.real if site in "kv" else pair.inputs["decoder_attention_mask"].bool()
    edit = replacing({(layer, 2)}, site, torch.zeros_like, at_indices(real, [-1]))
    with (
        pair.heads.ablate(f"{layer}.2", site=site, positions=[-1]),
        pair.heads.record(activations=f"{layer}.2") as recording,
    ):
        assert_near(metric(pair.model(**pair.inputs), pair.inputs).mean(), pair.score(edit), 1e-6)
    assert_near(
        recording.activation(f"{layer}.2", "k"),
        pair.run(pair.inputs, edit)[1][layer, 0, "k"][:, :, 2],
    )


@pytest.mark.parametrize("site", ["q", "k", "v", "out"])
def test_only_a_pattern_is_quadratic(site):
    heads, ids = (
        ah.attach(model := models.small("llama")),
        models.batch(tokens=1000)["input_ids"][:1],
    )
    with (
        LargestTensor() as largest,
        heads.ablate(NAMES, "patch", source=ids, site=site, positions=[5]),
        heads.record(activations=NAMES),
    ):
        model(ids).logits.sum().backward()
    assert largest.size < 1000**2 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "z"}, "site is 'z'"),
        ({"positions": [9]}, "has 9, but an example has only 9 tokens"),
        ({"positions": [-10]}, "has -10"),
        ({"positions": slice(20, 30)}, "none of the input's tokens"),
        ({"positions": slice(None, None, -1)}, "count upwards"),
        ({"positions": [1.5]}, "has a float"),
        ({"positions": "last"}, "is the text 'last'"),
        ({"positions": torch.ones(14, dtype=torch.bool)}, r"boolean \[batch, tokens\]"),
        ({"positions": torch.ones(3, 5, dtype=torch.bool)}, "3 sequences of 14 tokens"),
        ({"mode": "mean"}, "'mean' needs a source"),
        ({"mode": "mean", "site": "pattern", "source": models.batch("right")}, "same padding"),
        ({"mode": "patch", "site": "k", "source": torch.ones(3, 4).long()}, "do not cover"),
        ({"mode": "patch", "positions": [6], "source": torch.ones(3, 4).long()}, "do not cover"),
    ],
    ids=range(13),
)
def test_bad_arguments(options, message):
    pair = Pair("llama", "right")
    with pytest.raises((ValueError, TypeError), match=message), pair.heads.ablate(NAMES, **options):
        pair.model(**pair.inputs)


def test_positions_need_the_whole_prompt():
    pair = Pair("llama")
    ids = pair.inputs["input_ids"]
    for options in (
        {"prefill_chunk_size": 5},
        {"past_key_values": pair.heads.compress(ids[:, :5])},
    ):
        with (
            pytest.raises(NotImplementedError, match="whole prompt"),
            pair.heads.ablate(NAMES, positions=[0]),
        ):
            pair.model.generate(ids, max_new_tokens=2, **options)


def test_an_activation_that_was_not_recorded():
    pair = Pair("gpt2")
    with pair.heads.record(activations="0.1") as recording:
        pair.model(**pair.inputs)
    with pytest.raises(ValueError, match="list it in `activations`"):
        recording.activation("0.2")
    with pytest.raises(ValueError, match="one of q, k, v, out"):
        recording.activation("0.1", "pattern")

"""Every tool on both towers of vision-language models."""

import pickle

import pytest
import torch
import transformers

import attnhead_ext as ah
import model_coverage
import picture_models
import tiny_models
from models import assert_near
from plain_hooks import Eager

each_kind = pytest.mark.parametrize("kind", picture_models.KINDS)
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


@each_kind
@pytest.mark.parametrize("tool", model_coverage.TOOLS)
@torch.no_grad()
def test_against_eager_attention(kind, tool):
    given = (picture_models.inputs(kind, seed) for seed in (0, 1))
    getattr(model_coverage.Trial(picture_models.model(kind), *given), tool)()


@each_kind
@torch.no_grad()
def test_the_tower_is_recorded_whole(kind):
    eager, inputs = Eager(picture_models.model(kind)), picture_models.inputs(kind)
    heads = ah.attach(model := picture_models.model(kind))
    eager.run(inputs)
    with heads.record("0.1") as recording:
        model(**inputs)
    calls = eager.patterns[heads.layers[0]]
    assert len(calls) == (8 if kind == "qwen2_5_vl" else 1)
    expected = (
        calls[0][:, 1] if len(calls) == 1 else torch.block_diag(*(x[0, 1] for x in calls))[None]
    )
    assert_near(recording.pattern("0.1"), expected)
    assert_near(recording.stats("0.1").key_mass, expected.sum(1))


@each_kind
def test_importance_is_each_examples_own(kind):
    heads, inputs = ah.attach(picture_models.model(kind)), picture_models.inputs(kind)
    alone = [{name: x.chunk(2)[row] for name, x in inputs.items()} for row in (0, 1)]
    table = heads.importance(inputs)
    assert table["0.1"] > 0
    assert_near(table + 0, heads.importance(alone) + 0, 1e-4)


@each_kind
def test_each_tower_has_a_stream_of_its_own(kind):
    heads = ah.attach(picture_models.model(kind))
    inputs, source = (picture_models.inputs(kind, seed) for seed in (0, 1))
    edges = heads.edges(inputs, source, model_coverage.metric)
    links = {(x[0], y[0]) for x, y in zip(edges.sender, edges.receiver, strict=True)}
    assert links == {("0", "1"), ("0", "2"), ("1", "2"), ("3", "4")}
    assert {x[0] for x in heads.composition("1.0").top(99)} == {"0"}
    assert {x[0] for x in heads.composition("4.0").top(99)} == {"3"}
    assert {x[0] for x in heads.scan(length=5).induction.top(99)} == {"3", "4"}
    assert "earlier stream" in heads.logit_attribution(inputs, 3).note


def without_last_token(inputs):
    tokens = inputs["input_ids"].shape
    return {name: x[:, :-1] if x.shape == tokens else x for name, x in inputs.items()}


@each_kind
def test_a_cache_answers_about_its_own_picture(kind):
    heads, inputs = ah.attach(model := picture_models.model(kind)), picture_models.inputs(kind)
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(**inputs, **options).logits)
    cache = pickle.loads(pickle.dumps(heads.compress(without_last_token(inputs), keep=1)))
    model.generate(**tiny_models.tokens(), **GREEDY)  # which leaves Qwen a note of its own
    text = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    for given in (text, inputs):
        found = model.generate(**given, **options, past_key_values=cache.copy()).logits
        assert_near(torch.stack(found), expected, 1e-4)
    other = inputs | {"pixel_values": inputs["pixel_values"] + 1}
    with pytest.raises(ValueError, match="other pixel_values"):
        model.generate(**other, **GREEDY, past_key_values=cache)


def test_only_a_given_keep_cuts_a_picture():
    from attnhead_ext.caches import Context, score

    heads, inputs = ah.attach(picture_models.model("llava")), picture_models.inputs("llava")
    scored, is_picture = score(Context(heads._attached, inputs)), inputs["input_ids"] == 120
    for spares in (True, False):
        kept = torch.cat([*scored.chosen([0.5, 0.5], spares).values()], 1)
        assert kept.all(1)[is_picture].all() == spares
    assert heads.compress(inputs, keep=0.5).kept.nanmean() == pytest.approx(0.5, abs=0.02)


def test_siglips_pooling_has_heads():
    options = {
        "text_config": picture_models._TEXT,
        "vision_config": picture_models._TOWER | {"hidden_size": 64},
    }
    model = tiny_models.built(transformers.AutoModel, transformers.SiglipConfig(**options))
    inputs = tiny_models.tokens() | {"pixel_values": torch.randn(2, 3, 16, 16)}
    expected, heads = model(**inputs).image_embeds, ah.attach(model)
    assert heads.layers[-1] == "vision_model.head.attention"
    with heads.record("5.0") as recording:
        assert_near(model(**inputs).image_embeds, expected)
    assert recording.pattern("5.0").shape == (2, 1, 16)
    with heads.ablate("5.0"):
        assert not torch.allclose(model(**inputs).image_embeds, expected)
    assert {x[0] for x in heads.scan(length=5).entropy.top(99)} == {"0", "1"}

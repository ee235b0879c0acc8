"""Kinds of model that differ from a plain decoder, against their own eager attention."""

import copy

import pytest
import torch

import attnhead_ext as ah
import model_coverage
import models
import tiny_models
from attnhead_ext.capture._transformers import backend
from models import assert_near
from spread import assert_same_results, results

LATENT = {"weights"}
# Each with the tools that refuse it.
KINDS = {
    "cohere2": (),  # attention beside the MLP, and a multiplier on the logits
    "granite": (),  # multipliers on the stream
    "olmo2": {"weights", "prune"},  # norms after attention, and across heads
    "gemma3n_text": (),  # several streams
    "opt": (),
    "roberta": (),  # positions that start at 2 unless they are given
    "qwen3_moe": (),
    "qwen3_5_text": (),
    "qwen3_next": (),
    "lfm2": (),
    "falcon_h1": (),
    "nemotron_h": (),
    "inkling_text": {"weights"},
    "gemma4_text": (),
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT,
    "deepseek_v4": {"weights", "prune"},
    "qwen4": {"weights"},
    "minimax_m3_vl_text": (),
    "diffllama": {"weights", "prune", "cache", "compress"},
    "zamba2": {"logit_attribution", "edges", "weights", "prune", "cache", "compress"},
}
GREEDY = {"max_new_tokens": 9, "min_new_tokens": 9, "do_sample": False}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_each_tool_is_right_or_refuses(kind):
    trial = model_coverage.trial_of(kind)
    outcomes = {x: model_coverage.outcome(getattr(trial, x)) for x in model_coverage.TOOLS}
    verdicts = {tool: x for tool, (x, _) in outcomes.items() if x != "right"}
    assert verdicts == dict.fromkeys(KINDS[kind], "refused"), outcomes


def test_the_trial_sees_a_wrong_result(monkeypatch):
    trial = model_coverage.trial_of("llama")
    monkeypatch.setattr(backend, "_edited", lambda _, __, ___, *results: results)
    assert model_coverage.outcome(trial.ablate)[0] == "wrong"


def test_a_sink_for_each_query():
    model_coverage.trial_of("inkling2_text").forward()


def test_heads_are_named_by_their_blocks(tmp_path):
    blocks = ["linear_attention", "full_attention", "full_attention", "linear_attention"]
    heads = ah.attach(model := tiny_models.tiny("qwen3_5_text", layer_types=blocks))
    assert heads.layers == [None, "model.layers.1.self_attn", "model.layers.2.self_attn", None]
    assert {name[0] for name in heads.names} == {"1", "2"}
    table = heads.importance(given := tiny_models.tokens())
    assert table.isnan().all(1).tolist() == [True, False, False, True]
    assert len(heads.weakest(table, 0.5, even=True)) == 4
    with pytest.raises(ValueError, match="block 0 has no attention"):
        heads.ablate("0.1")
    with heads.ablate("2.3"):
        expected = model(**given).logits
    heads.prune("2.3")
    heads.save(tmp_path)
    assert '"kept_heads": [null, [0, 1, 2]]' in (tmp_path / "attnhead.json").read_text()
    loaded = ah.load(tmp_path)
    assert ah.attach(loaded).names == heads.names
    assert_near(loaded(**given).logits, expected)


@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v32", "qwen4", "minimax_m3_vl_text"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_is_recorded_and_ablated_as_one_pass(kind, cache):
    heads, given = ah.attach(model := tiny_models.tiny(kind)), tiny_models.tokens()
    name, source = heads.names[-1], tiny_models.tokens(1)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    with heads.ablate(name, "mean", source=source), heads.record(name) as steps:
        outputs = model.generate(**given, **GREEDY, **options, cache_implementation=cache)
    ids = outputs.sequences[:, :-1]
    real = torch.nn.functional.pad(given["attention_mask"], (0, 8), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    with heads.ablate(name, "mean", source=source), heads.record(name) as whole:
        logits = model(ids, attention_mask=real, position_ids=positions).logits
    assert_near(torch.stack(outputs.logits, 1), logits[:, 19:], 1e-4)
    assert_near(steps.pattern(name), whole.pattern(name), 1e-4)
    assert torch.equal(steps.stats(name).entropy.isnan(), real == 0)


def test_keys_that_are_no_tokens_cannot_be_joined_over_steps():
    heads = ah.attach(model := tiny_models.tiny("deepseek_v4"))
    with heads.record(heads.names, stats=["entropy"]) as recording:
        model.generate(**tiny_models.tokens(padding=0), **GREEDY)
    assert all(recording.stats(layer).entropy.shape == (2, 4, 28) for layer in range(4))
    assert not heads.scan(length=5).entropy.isnan().any()
    with pytest.raises(NotImplementedError, match="keys that are no tokens"):
        [recording.pattern(name) for name in heads.names]


def test_decoding_reads_only_the_chosen_keys(monkeypatch):
    ah.attach(model := tiny_models.tiny("deepseek_v32"))
    attend, problems = backend.autograd.attend, []
    monkeypatch.setattr(
        backend.autograd, "attend", lambda x, **y: problems.append(x) or attend(x, **y)
    )
    model.generate(**tiny_models.tokens(), **GREEDY)
    assert problems[0].mask_cells is not None
    assert {x.keys for x in problems if x.q.shape[2] == 1} == {model.config.index_topk}


def test_blocks_of_keys_need_the_model_attached():
    ah.hf.register()
    (model := tiny_models.tiny("minimax_m3_vl_text")).set_attn_implementation("attnhead")
    with pytest.raises(NotImplementedError, match="block_indices without its padding"):
        model(**tiny_models.tokens())


def test_offloaded_weights(tmp_path):
    (whole := models.small("llama")).save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    places |= dict.fromkeys(
        ["model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb"], "cpu"
    )
    model = type(whole).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path
    )
    assert model.lm_head.weight.is_meta
    given, heads = models.batch("left"), ah.attach(model)
    expected = results(ah.attach(whole), whole, copy.copy(given))
    assert_same_results(results(heads, model, given), expected)
    for call in (heads.prune, heads.ov_circuit):
        with pytest.raises(NotImplementedError, match=r"offloaded|in memory"):
            call("1.1")
    assert_same_results(results(heads, model, given), expected)


@pytest.mark.slow
def test_pythia_with_its_real_weights():
    name, text = "EleutherAI/pythia-70m", "The ferry to Tolmouth left at six. The ferry to Tol"
    inputs = dict(models.tokenizer(name)(text, return_tensors="pt"))
    source = inputs | {"input_ids": inputs["input_ids"].roll(1, 1)}
    trial = model_coverage.Trial(models.pretrained(name).float(), inputs, source)
    # Its scores are so large that float32 leaves eager attention's own patterns only three digits.
    model_coverage.Trial(models.pretrained(name).double(), inputs, source).record()
    for tool in (x for x in model_coverage.TOOLS if x != "record"):
        getattr(trial, tool)()


@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v3"])
@torch.no_grad()
def test_they_compile_whole(kind):
    model, inputs = tiny_models.tiny(kind), tiny_models.tokens(padding=0) | {"logits_to_keep": 1}
    expected = model(**inputs).logits
    ah.attach(model)
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits, expected)

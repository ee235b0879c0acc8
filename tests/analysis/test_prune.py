"""Pruning equals zero ablation, and a pruned model saves and loads."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import attnhead_ext as ah
import models
from models import assert_near

KINDS = [*models.DECODERS, "bert", "roberta", "distilbert", "vit"]
LAYER_0 = [f"0.{head}" for head in range(6)]
# With two KV heads: a group gone; groups of 1 and 3, which 2 KV heads also divide; groups of 2.
CUTS = {
    "uneven": [["0.3", "1.0"], ["0.4", "0.5", "1.1", "2.0", "2.4"]],
    "an empty first layer": [LAYER_0[:2], [*LAYER_0[2:], "2.1"]],
}
cuts = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)


def pruned(kind, cut=CUTS["uneven"]):
    model = models.small(kind)
    for names in cut:
        ah.attach(model).prune(names)
    return model


@cuts
@pytest.mark.parametrize("kind", KINDS)
def test_pruning_equals_zero_ablation(kind, cut):
    model, whole, names = pruned(kind, cut), models.small(kind), cut[0] + cut[1]
    given, heads = models.inputs(model, "left"), ah.attach(model)
    assert heads.names == [name for name in ah.attach(whole).names if name not in names]
    assert model.num_parameters() <= whole.num_parameters() - len(names) * 2 * 48 * 8
    logits = models.real_logits(model, given)
    logits.sum().backward()
    with ah.attach(whole).ablate(names):
        assert_near(logits, models.real_logits(whole, given))
        for options in [{}, {"cache_implementation": "static"}, {"num_beams": 2}]:
            if model.can_generate():
                pair = (m.generate(**given, max_new_tokens=6, **options) for m in (model, whole))
                assert torch.equal(*pair)
        if kind != "vit":
            found, expected = (x.scan(length=9).entropy for x in (heads, ah.attach(whole)))
            assert found.isnan().sum() == len(names)
            assert_near(found[~found.isnan()], expected[~found.isnan()])


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_uneven_groups_in_a_graph(way):
    model, given = pruned("llama"), models.batch() | {"use_cache": False}
    expected = model(**given).logits
    torch.compiler.reset()
    with torch.no_grad():
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
        traced = torch.export.export(model, (), given).module() if way == "exported" else traced
        assert_near(traced(**given).logits, expected)
    weight = model.model.layers[1].self_attn.k_proj.weight
    logits = (traced(**given).logits, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), weight)[0] for x in logits))


def test_a_kv_head_goes_with_its_group_and_so_does_its_cache():
    cache = pruned("llama")(**models.batch()).past_key_values
    assert [layer.keys.shape[1] for layer in cache.layers] == [1, 2, 2]


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_a_pruned_model_runs_detached_unless_its_groups_are_uneven(kind):
    model, given = pruned(kind, [[*LAYER_0, "1.0", "1.3"]]), models.batch("right")
    expected = models.real_logits(model, given)
    ah.attach(model).detach()
    assert_near(models.real_logits(model, given), expected)
    assert len(ah.attach(model).names) == 10
    if kind == "llama":
        ah.attach(model).prune(["2.0", "2.1"])
        with pytest.raises(RuntimeError, match="uneven groups"):
            ah.attach(model).detach()
        model.set_attn_implementation("sdpa")
        with pytest.raises(RuntimeError, match="uneven groups"):
            model(**given)


@cuts
@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_loading(kind, cut, tmp_path):
    dtype = torch.bfloat16 if cut is CUTS["uneven"] else torch.float32
    model = models.small(kind, dtype=dtype)
    ah.attach(model.train()).prune(cut[0] + cut[1])
    ah.attach(model).save(tmp_path)
    loaded, given = ah.load(tmp_path), models.inputs(model, "left")
    assert (type(loaded), loaded.dtype, loaded.training) == (type(model), dtype, False)
    assert loaded.num_parameters() == model.num_parameters()
    assert loaded.config._attn_implementation == "attnhead"
    assert ah.attach(loaded).names == ah.attach(model).names
    assert torch.equal(models.real_logits(loaded, given), models.real_logits(model.eval(), given))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        type(model).from_pretrained(tmp_path, ignore_mismatched_sizes=True)

    ah.attach(loaded).prune("1.5")
    ah.attach(loaded).save(tmp_path / "again")
    assert ah.attach(ah.load(tmp_path / "again")).names == ah.attach(loaded).names


def test_an_unpruned_model_of_any_family_saves(tmp_path):
    model = models.small("t5")
    ah.attach(model).save(tmp_path / "new" / "folder")
    loaded = ah.load(tmp_path / "new" / "folder")
    assert torch.equal(*(models.real_logits(m, models.inputs(m)) for m in (loaded, model)))


def test_format_1_opens(tmp_path):
    """A folder written here without our code. Keep this as it is."""
    model = models.small("gpt2")
    state = {name: x.clone() for name, x in model.state_dict().items() if name != "lm_head.weight"}
    for name, dim, parts in (
        ("c_attn.weight", 1, 3),
        ("c_attn.bias", 0, 3),
        ("c_proj.weight", 0, 1),
    ):
        whole = state[key := f"transformer.h.1.attn.{name}"].unflatten(dim, (parts, 6, 8))
        state[key] = whole.index_select(dim + 1, torch.tensor([0, 2, 3])).flatten(dim, dim + 2)
    save_file(state, tmp_path / "model.attnhead.safetensors")
    model.config.save_pretrained(tmp_path)
    (tmp_path / "attnhead.json").write_text(
        '{"format": 1, "class": "GPT2LMHeadModel", "kept_heads": [null, [0, 2, 3], null]}'
    )
    with ah.attach(model).ablate(["1.1", "1.4", "1.5"]):
        assert_near(*(models.real_logits(m, models.batch()) for m in (ah.load(tmp_path), model)))


def test_a_failed_save_leaves_what_was_there(tmp_path):
    heads, tokenizer = ah.attach(pruned("gpt2")), mock.Mock()
    tokenizer.save_pretrained.side_effect = OSError("the disk is full")
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    for folder in ("empty", "new"):
        with pytest.raises(OSError, match="the disk is full"):
            heads.save(tmp_path / folder, tokenizer=tokenizer)
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="a new or an empty folder"):
            heads.save(taken)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2, and this attnhead_ext reads only 1"),
        ({"class": "pipeline"}, "is damaged"),
        ({"kept_heads": 3}, "is damaged"),
        ({"kept_heads": [None]}, "lists 1 layers, but the model has 3"),
        ({"kept_heads": [[9], None, None]}, r"lists heads \[9\]"),
        ({"kept_heads": [None] * 3}, "do not fit attnhead.json: .* is mismatched"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, change, message):
    ah.attach(pruned("gpt2")).save(tmp_path)
    manifest = tmp_path / "attnhead.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ah.load(tmp_path)


def test_wrong_weights_are_refused(tmp_path):
    ah.attach(pruned("gpt2")).save(tmp_path)
    state = load_file(file := tmp_path / "model.attnhead.safetensors")
    del state["transformer.ln_f.bias"]
    save_file(state, file)
    with pytest.raises(ValueError, match=r"transformer\.ln_f\.bias is missing"):
        ah.load(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="are damaged"):
        ah.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"has no attnhead\.json"):
        ah.load(tmp_path / "nothing")


def test_a_wrapped_projection_is_refused():
    model = models.small("llama")
    attention = model.model.layers[2].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj)
    with pytest.raises(NotImplementedError, match="merge adapters"):
        ah.attach(model).prune(["0.0", "2.0"])
    assert len(ah.attach(model).names) == 18

"""A pruned model loads whole, however it was saved."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import attnhead_ext as ah
import models
from models import assert_near
from pruning import CUTS, KINDS, cuts, in_every_stack, logits_of, pruned


@cuts
@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_loading(kind, cut, tmp_path):
    dtype = torch.bfloat16 if cut is CUTS["uneven"] else torch.float32
    model = models.small(kind, dtype=dtype)
    ah.attach(model.train()).prune(in_every_stack(model, cut[0] + cut[1]))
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
        ({"format": 3}, "has format 3, and this attnhead_ext reads only up to 2"),
        ({"class": "pipeline"}, "is damaged"),
        ({"kept_heads": 3}, "is damaged"),
        ({"kept_heads": [None]}, "lists 1 layers, but the model has 3"),
        ({"kept_heads": [[9], None, None]}, r"lists heads \[9\]"),
        ({"kept_heads": [None] * 3}, "do not fit attnhead.json: its heads differ"),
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
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        ah.load(tmp_path / "nothing")
    (tmp_path / "nothing").mkdir()
    with pytest.raises(FileNotFoundError, match=r"has no attnhead\.json"):
        ah.load(tmp_path / "nothing")


@pytest.mark.parametrize("kind", ["gpt2", "vit", "t5", "dinov2", "gpt_neox"])
@pytest.mark.parametrize("shard", ["1GB", "30KB"])
def test_save_pretrained(kind, shard, tmp_path):
    (model := pruned(kind)).save_pretrained(tmp_path / "a", max_shard_size=shard)
    ah.load(tmp_path / "a").save_pretrained(tmp_path / "b")
    loaded = ah.load(str(tmp_path / "b"), dtype=torch.float64)
    assert (loaded.dtype, ah.attach(loaded).names) == (torch.float64, ah.attach(model).names)
    assert torch.equal(logits_of(loaded.float()), logits_of(model))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path / "a")


def test_a_pruned_part_saves_with_the_whole_and_alone(tmp_path):
    model = models.small("llama")
    ah.attach(model.model).prune("1.2")
    for name, saved in (("whole", model), ("part", model.model)):
        saved.save_pretrained(tmp_path / name)
        assert ah.attach(ah.load(tmp_path / name)).names == ah.attach(model).names


def test_newer_weights_in_the_same_folder_are_the_ones_that_load(tmp_path):
    ah.attach(pruned("gpt2")).save(tmp_path)
    model = ah.load(tmp_path)
    model.transformer.ln_f.bias.data += 1
    ah.attach(model).prune("1.5")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(ah.load(tmp_path)), logits_of(model))


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_another_prunings_state_is_matched_or_refused(kind):
    source = pruned(kind, [["0.0", "1.1"]])
    for cut in ([[]], [["0.0"]]):
        (model := pruned(kind, cut)).load_state_dict(source.state_dict())
        assert ah.attach(model).names == ah.attach(source).names
        assert torch.equal(logits_of(model), logits_of(source))

    model = pruned(kind, [["0.3", "1.1"]])
    expected, state = logits_of(model), {name: x * 1 for name, x in source.state_dict().items()}
    with pytest.raises(ValueError, match="pruned in the same way"):
        model.load_state_dict(state)
    assert torch.equal(logits_of(model), expected)

    model = pruned(kind, [["0.0", "0.3"]])
    ah.attach(model).detach()
    with pytest.raises(ValueError, match="pruned in the same way"):
        model.load_state_dict(pruned(kind, [["0.1", "0.4"]]).state_dict())


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_an_optimizer_that_is_made_before_loading_has_every_parameter(kind):
    optimizer = torch.optim.AdamW((model := pruned(kind, [[]])).parameters())
    model.load_state_dict(pruned(kind, CUTS["an empty first layer"]).state_dict())
    assert {*optimizer.param_groups[0]["params"]} == {*model.parameters()}
    assert torch.equal(logits_of(model), logits_of(pruned(kind, CUTS["an empty first layer"])))


def test_a_state_with_other_keys_is_refused_even_without_strict():
    state = {f"old.{name}": x for name, x in pruned("vit").state_dict().items()}
    with pytest.raises(ValueError, match="its keys are not this model's"):
        pruned("vit", [[]]).load_state_dict(state, strict=False)
    assert pruned("vit").load_state_dict(state, strict=False).unexpected_keys


def test_a_state_whose_keys_transformers_renamed_loads_as_a_trainer_gives_it(tmp_path):
    (saved := pruned("vit")).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    assert state.keys() != saved.state_dict().keys()
    for model in (pruned("vit", [[]]), pruned("vit")):
        for parameter in model.parameters():
            parameter.data.zero_()
        assert not any(model.load_state_dict(state, False))
        assert torch.equal(logits_of(model), logits_of(saved))


def test_a_pickled_state_beside_its_configuration(tmp_path):
    (model := pruned("llama")).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits_of(ah.load(tmp_path)), logits_of(model))


def test_a_state_that_belies_its_records_changes_nothing():
    state, heads = pruned("gpt2").state_dict(), ah.attach(model := models.small("gpt2"))
    state["transformer.h.2.attn.attnhead_kept_heads"] = torch.tensor([1])
    expected = logits_of(model)
    with pytest.raises(ValueError, match=r"h\.2\.attn\.c_attn\.weight has shape"):
        model.load_state_dict(state)
    assert len(heads.names) == 18
    assert torch.equal(logits_of(model), expected)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_adapters_are_refused_until_they_are_merged(kind, tmp_path):
    import peft

    heads = ah.attach(model := pruned(kind))
    config = peft.LoraConfig(
        target_modules=["o_proj", "down_proj"][kind == "phi3" :], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    with pytest.raises(NotImplementedError, match="merge any adapters"):
        heads.save(tmp_path / "a")
    assert not (tmp_path / "a").exists()
    expected = logits_of(adapted)
    ah.attach(adapted.merge_and_unload()).save(tmp_path / "a")
    assert_near(logits_of(ah.load(tmp_path / "a")), expected)


def test_an_empty_folder_is_filled_and_stays_itself(tmp_path, monkeypatch):
    (folder := tmp_path / "own").mkdir(0o700)
    before = folder.stat()
    monkeypatch.chdir(folder)
    ah.attach(pruned("gpt2")).save(".")
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert len(ah.attach(ah.load(".")).names) == 11


def test_a_name_on_the_hub_with_options():
    models.tokenizer(models.DISTILBERT)
    model = ah.load(models.DISTILBERT, dtype=torch.bfloat16, revision="main")
    assert (type(model).__name__, model.dtype) == (
        "DistilBertForSequenceClassification",
        torch.bfloat16,
    )
    assert len(model._attnhead_heads.names) == 72


def test_a_new_classifier_needs_to_be_asked_for(tmp_path):
    ah.attach(pruned("distilbert")).save(tmp_path)
    with pytest.raises(ValueError, match=r"classifier\.bias is mismatched"):
        ah.load(tmp_path, num_labels=3)
    assert logits_of(ah.load(tmp_path, num_labels=3, ignore_mismatched_sizes=True)).shape == (3, 3)


def test_a_trainer_stops_resumes_and_its_checkpoint_loads(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    rows = [{"input_ids": x, "labels": int(x[0]) % 2} for x in torch.randint(2, 97, (12, 9))]

    def train(model, folder, callbacks=(), **options):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3}
        arguments = transformers.TrainingArguments(
            tmp_path / folder, use_cpu=True, learning_rate=0.01, **settings
        )
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[*callbacks]).train(
            **options
        )
        return logits_of(model.eval())

    expected = train(pruned("distilbert"), "straight")
    halfway = train(pruned("distilbert"), "stopped", [Stop()])
    assert not torch.allclose(halfway, expected, atol=0.01)
    checkpoint = str(tmp_path / "stopped" / "checkpoint-2")
    for model in (ah.load(checkpoint), pruned("distilbert"), pruned("distilbert", [[]])):
        assert_near(train(model, "stopped", resume_from_checkpoint=checkpoint), expected)
    assert_near(logits_of(ah.load(tmp_path / "stopped" / "checkpoint-4")), expected)

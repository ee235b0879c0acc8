"""Pruned models that run without attnhead_ext: portable checkpoints, and ONNX."""

import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch

import any_models
import attnhead_ext as ah
import models
from models import assert_near
from pruning import KINDS, cuts, logits_of, pruned


def reopened(model, folder):
    ah.attach(model).save(folder, portable=True)
    assert not any("attnhead" in x.name or b"attnhead" in x.read_bytes() for x in folder.iterdir())
    plain, report = type(model).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert_near(logits_of(plain, "right"), logits_of(model, "right"))
    return plain


def evenly_pruned(kind, share):
    heads = ah.attach(model := models.small(kind))
    heads.prune(heads.weakest(torch.rand(len(heads.layers), 6), share, even=True))
    return model


@cuts
@pytest.mark.parametrize("kind", KINDS)
def test_uneven_layers_are_saved_with_zeros(kind, cut, tmp_path):
    with pytest.warns(UserWarning, match="saved as zeros"):
        plain = reopened(pruned(kind, cut), tmp_path)
    assert plain.num_parameters() == models.small(kind).num_parameters()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("share", [1 / 3, 0.5])
@pytest.mark.parametrize(
    "kind", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "phi3", "olmo", "vit"]
)
def test_even_layers_are_saved_smaller(kind, share, tmp_path):
    model = evenly_pruned(kind, share)
    size = reopened(model, tmp_path).num_parameters()
    assert size == model.num_parameters() < models.small(kind).num_parameters()


@pytest.mark.parametrize("kind", ["gpt2", "bert", "gpt_neox", "t5", "clip"])
def test_a_configuration_that_cannot_say_so_gets_zeros(kind, tmp_path):
    with pytest.warns(UserWarning, match="saved as zeros"):
        reopened(evenly_pruned(kind, 0.5), tmp_path)


PIPELINE = """
import sys, torch, transformers
sys.modules["attnhead_ext"] = None
writer = transformers.pipeline("text-generation", sys.argv[1], device="cpu")
text = writer("The ferry", max_new_tokens=3, do_sample=False)[0]["generated_text"]
logits = writer.model(**writer.tokenizer(text, return_tensors="pt")).logits
torch.save((text, logits, writer.model.num_parameters()), sys.argv[2])
"""


@pytest.mark.slow
def test_a_pipeline_runs_smollm2_without_a_third_of_its_heads_and_without_us(tmp_path):
    model, tokenizer = models.pretrained(models.SMOLLM2).float(), models.tokenizer(models.SMOLLM2)
    heads, before = ah.attach(model), model.num_parameters()
    table = heads.importance(tokenizer("The ferry left at six, in fog.", return_tensors="pt"))
    heads.prune(heads.weakest(table, 1 / 3, even=True))
    heads.save(tmp_path / "model", tokenizer=tokenizer, portable=True)
    subprocess.run(
        [sys.executable, "-c", PIPELINE, tmp_path / "model", tmp_path / "out"], check=True
    )
    text, logits, size = torch.load(tmp_path / "out")
    assert (len(heads.names), size) == (180, model.num_parameters())
    assert size < before - 6e6
    assert_near(logits, model(**tokenizer(text, return_tensors="pt")).logits)


def through_onnx(model, example, other, file, **options):
    """Its first output on the other inputs, and how many numbers the file holds."""
    torch.onnx.export(
        model.eval(),
        (),
        file,
        kwargs=example | options,
        verbose=False,
        dynamic_shapes={name: {1: torch.export.Dim.DYNAMIC} for name in example}
        | dict.fromkeys(options),
    )
    graph = onnx.load(file).graph
    assert {node.domain for node in graph.node} == {""}
    out = onnxruntime.InferenceSession(file).run(
        None, {name: x.numpy() for name, x in other.items()}
    )
    return torch.from_numpy(out[0]), sum(torch.Size(x.dims).numel() for x in graph.initializer)


@pytest.mark.parametrize("kind", ["distilbert", "llama", "phi3"])
def test_a_pruned_model_exports_to_onnx_at_its_size(kind, tmp_path):
    model, other = pruned(kind), models.batch("right", tokens=9)
    options = {"use_cache": False} if model.can_generate() else {}
    logits, size = through_onnx(model, models.batch(), other, tmp_path / "a.onnx", **options)
    assert_near(logits, model(**other).logits)
    assert size == pytest.approx(model.num_parameters(), rel=0.02)


def test_our_modules_and_an_attached_model_export_to_onnx(tmp_path):
    gpt, multihead = any_models.small_gpt(), ah.MultiheadAttention(8, 4, batch_first=True)
    ah.attach(gpt, any_models.tokens()).prune(["0.1", "2.0"])
    multihead.prune([1])
    for model, new in (
        (gpt, lambda n: {"tokens": any_models.tokens(n)}),
        (multihead, lambda n: {x: torch.randn(2, n, 8) for x in ("query", "key", "value")}),
        (ah.AttentionHead(8, 4, causal=True), lambda n: {"x": torch.randn(2, n, 8)}),
    ):
        found, _ = through_onnx(model, new(14), other := new(9), tmp_path / "a.onnx")
        expected = model(**other)
        assert_near(found, expected[0] if model is multihead else expected)

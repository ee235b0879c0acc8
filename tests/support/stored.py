"""One of each kind of thing that users store. Run as a program, it writes them into a folder.

tests/project/test_released.py runs that with an earlier release's Python code.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":  # no kernel's result matters here, so that release is not compiled
    sys.modules["attnhead_ext._C"] = mock.MagicMock(
        Cpu=mock.MagicMock(**{"return_value.busy_tasks.return_value": 1}),
        mask_cell=(64, 32),
        max_length=2**29,
        max_head_dim=1024,
        build_record='{"id": "", "nvcc": null, "architectures": [], "left_out": ""}',
    )

import torch
from torch.overrides import TorchFunctionMode

import attnhead_ext as ah
import models
from any_models import small_gpt, tokens

FUNCTIONS = """attention attention_packed attention_pattern head_stats merge_attention qk_scores
    masked_softmax aggregate_values scaled_dot_product_attention attach load""".split()  # noqa: SIM905
PRUNED = {"gpt2": ["0.1", *(f"1.{head}" for head in range(6))], "llama": ["0.1", "2.4", "2.5"]}


def modules():
    torch.manual_seed(0)
    pruned = ah.MultiheadAttention(8, 4, batch_first=True)
    pruned.add_gates().data.uniform_()
    pruned.prune([1])
    return {"head": ah.AttentionHead(8, 4, causal=True, bias=True), "pruned": pruned}


def attached(kind, is_pruned):
    model = models.small(kind)
    heads = ah.attach(model)
    heads.prune(PRUNED[kind] if is_pruned else [])
    return model, heads


class EveryOperator(torch.nn.Module):
    def forward(self, q, k, v, bias, sinks, offsets):
        options = {"causal": True, "window": (3, 0), "softcap": 2.0, "sinks": sinks}
        pattern = ah.masked_softmax(ah.qk_scores(q, k), bias, causal=True)
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        return (
            *ah.attention(q, k, v, bias, return_lse=True, **options),
            ah.scaled_dot_product_attention(q, k, v, is_causal=True),
            ah.attention_packed(*packed, offsets, offsets),
            ah.aggregate_values(pattern, v),
            ah.head_stats(q, k, **options).entropy,
        )


def program_inputs(count=6):
    torch.manual_seed(count)
    q, k, v = torch.randn(3, 1, 2, count, 4)
    return q, k, v, torch.randn(count, count), torch.randn(2), torch.tensor([0, 2, count])


class RandomOutputs(TorchFunctionMode):
    """The release's kernels are not there to write theirs."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if "empty" in getattr(function, "__name__", ""):
            result.copy_(3 * torch.rand(result.shape, generator=torch.Generator()))
        return result


def recorded():
    model, heads = attached("llama", is_pruned=True)
    with torch.no_grad(), heads.record("1.1") as recording:
        model.generate(**models.batch("left"), max_new_tokens=3)
    return recording


def read(recording):
    summary = recording.summary().entropy + 0
    return [summary, recording.pattern("1.1"), *recording.stats(2)[:4]]


def with_caches(is_filled=True):
    """With one layer, what a cache holds does not depend on any kernel."""
    heads = ah.attach(model := models.small("llama", num_hidden_layers=1))
    caches = [heads.cache(), heads.cache(whole=["0.0"], window=4, dtype=torch.int8)]
    with torch.no_grad():
        for cache in caches if is_filled else ():
            model(tokens(40)[:, :35], past_key_values=cache)
    return model, caches


def narrowed(kind):
    """Attached, and to be pruned by loading a state: `prune` would check it with the kernels."""
    model = small_gpt() if kind == "own" else models.small("phi3")
    return model, ah.attach(model, tokens() if kind == "own" else None)


def write_what_format_2_added(folder):
    torch.save(with_caches(), folder / "caches.pt")
    torch.save(ah.sparse_mask(lambda b, h, i, j: j <= i, 70, 70), folder / "mask.pt")
    for kind in ("own", "phi3"):
        model, _ = narrowed(kind)
        model.load_state_dict(torch.load(folder / f"narrow {kind}.pt"))
        torch.save(model, folder / f"narrowed {kind}.pt")


def write(folder):
    from attnhead_ext.analysis import _tables

    values = torch.eye(2)
    if hasattr(_tables, "grid_of"):  # which the first release had not
        layers = [SimpleNamespace(heads=(0, 1), built=2, kind="decoder")] * 2
        values = _tables.grid_of(layers, dict(enumerate(values)))
    torch.save({name: x.state_dict() for name, x in modules().items()}, folder / "states.pt")
    torch.save(modules(), folder / "modules.pt")
    functions = [getattr(ah, name) for name in FUNCTIONS]
    functions += [getattr(ah.distributed, name) for name in ah.distributed.__all__]
    results = {
        "functions": [*map(partial, functions), ah.hf.register],
        "stats": ah.HeadStats(*torch.eye(5)),
        "circuit": modules()["pruned"].qk_circuit(),
        "scores": _tables.Scores({"induction": values}, {"description": "A scan."}),
    }
    torch.save(results, folder / "results.pt")
    for kind in PRUNED:
        torch.save(attached(kind, is_pruned=False)[0], folder / f"attached {kind}.pt")
        model, heads = attached(kind, is_pruned=False)
        with heads.ablate("1.0"), heads.record():
            torch.save(model, folder / f"ablated {kind}.pt")
        model, heads = attached(kind, is_pruned=True)
        torch.save(model, folder / f"pruned {kind}.pt")
        torch.save(model.state_dict(), folder / f"state of {kind}.pt")
        heads.save(folder / kind)
    with RandomOutputs():
        torch.save((recording := recorded(), read(recording)), folder / "recording.pt")
        if hasattr(ah, "sparse_mask"):
            write_what_format_2_added(folder)
    program = torch.export.export(EveryOperator(), program_inputs())
    torch.export.save(program, folder / "program.pt2")
    schemas = (str(x) for x in torch._C._jit_get_all_schemas())
    (folder / "schemas").write_text("\n".join(x for x in schemas if x.startswith("attnhead_ext::")))


if __name__ == "__main__":
    assert Path(ah.__file__).is_relative_to(Path.cwd()), "this is not the release's code"
    write(Path(sys.argv[1]))

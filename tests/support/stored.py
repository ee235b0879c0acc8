"""One of each kind of thing that users store. Run as a program, it writes them into a folder.

tests/project/test_released.py runs that with an earlier release's Python code.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":  # storing runs no kernel, so that release need not be compiled
    sys.modules["attnhead_ext._C"] = mock.MagicMock(
        max_length=2**29,
        max_head_dim=1024,
        build_record='{"id": "", "nvcc": null, "architectures": [], "left_out": ""}',
    )

import torch

import attnhead_ext as ah
import models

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


def program_inputs(tokens=6):
    torch.manual_seed(tokens)
    q, k, v = torch.randn(3, 1, 2, tokens, 4)
    return q, k, v, torch.randn(tokens, tokens), torch.randn(2), torch.tensor([0, 2, tokens])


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
    program = torch.export.export(EveryOperator(), program_inputs())
    torch.export.save(program, folder / "program.pt2")
    schemas = (str(x) for x in torch._C._jit_get_all_schemas())
    (folder / "schemas").write_text("\n".join(x for x in schemas if x.startswith("attnhead_ext::")))


if __name__ == "__main__":
    assert Path(ah.__file__).is_relative_to(Path.cwd()), "this is not the release's code"
    write(Path(sys.argv[1]))

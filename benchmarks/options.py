"""Times each option of attention against attention without it, interleaved in one run."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from rich.table import Table
from torch import Tensor

import attnhead_ext as ah
from attnhead_ext._accuracy import measure_inference_errors, seeded, value_and_gradients
from attnhead_ext._timing import time_interleaved
from command_line import Run, start

HEADS = 8
DIMS = (64, 128)


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    options: dict[str, Any]
    baseline: dict[str, Any] = field(default_factory=dict)


def cases(run: Run) -> Iterator[Case]:
    tokens = 2048
    key = torch.arange(tokens, device=run.device)
    noise = run.randn(tokens, tokens)
    slopes = 2.0 ** -torch.arange(1, HEADS + 1, device=run.device)
    # Their lengths differ, and no end falls on a tile's.
    document = torch.bucketize(key, key.new_tensor([200, 500, 730, 1000, 1310, 1530, 1790]))
    options: dict[str, dict[str, Any]] = {
        "dense boolean mask": {"mask": noise > -1},
        "dense bias": {"mask": noise},
        "key padding, last 1%": {"mask": key < 0.99 * tokens},
        "key mask, a random half": {"mask": noise[0] > 0},
        "mask of 8 documents": {"mask": document[:, None] == document},
        "softcap 30": {"softcap": 30.0},
        "dropout 0.1": {"dropout_p": 0.1},
        "ALiBi": {"alibi_slopes": slopes},
        "sinks": {"sinks": slopes},
    }
    yield from (Case(name, tokens, chosen) for name, chosen in options.items())
    yield Case("window (255, 0), against causal", 8192, {"window": (255, 0)}, {"causal": True})


def check(case: Case, inputs: list[Tensor]) -> None:
    """The last queries of the first head."""
    options = {
        name: value[:1] if name in ("alibi_slopes", "sinks") else value
        for name, value in case.options.items()
    }
    if "mask" in options and options["mask"].dim() == 2:
        options["mask"] = options["mask"][-512:]
    q, k, v = (tensor[:1, :1] for tensor in inputs)
    ours, exact = (seeded(partial(f, **options)) for f in (ah.attention, ah.reference.attention))
    errors = measure_inference_errors(ours, exact, [q[..., -512:, :], k, v])
    if not all(error.passed for error in errors):
        raise SystemExit(f"wrong result for {case.name}: {errors}")


def ratios(case: Case, dim: int, run: Run) -> Iterator[float]:
    """Forward, then forward plus backward."""
    shape = (16 if run.device.type == "cuda" else 1, HEADS, case.tokens, dim)
    *inputs, grad = (run.randn(*shape) for _ in range(4))
    check(case, inputs)
    pair = [partial(ah.attention, **options) for options in (case.options, case.baseline)]
    for calls in (
        [partial(function, *inputs) for function in pair],
        [partial(value_and_gradients, function, inputs, grad) for function in pair],
    ):
        with_option, without = time_interleaved(calls, run.device, run.seconds)
        yield with_option / without


def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    table = Table("option", "tokens", title="Time with the option / time without", box=None)
    for dim in DIMS:
        for heading in ("forward", "with backward"):
            table.add_column(f"dim {dim}\n{heading}", justify="right")
    for case in run.progress(list(cases(run))):
        found = [ratio for dim in DIMS for ratio in ratios(case, dim, run)]
        table.add_row(case.name, f"{case.tokens:,}", *(f"{ratio:.2f}x" for ratio in found))
    run.console.print(table)


if __name__ == "__main__":
    main()

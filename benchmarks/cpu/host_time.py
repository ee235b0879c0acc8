"""Times a call so small that its kernel takes almost nothing, beside torch's SDPA."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from rich.table import Table

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext._accuracy import Function
from attnhead_ext._timing import time_interleaved
from command_line import start

FUNCTIONS: dict[str, Function] = {
    "attention": ah.attention,
    "our SDPA": ah.scaled_dot_product_attention,
    "torch's SDPA": torch.nn.functional.scaled_dot_product_attention,
}


def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    table = Table("microseconds", *FUNCTIONS, "attention / torch's", box=None)
    plain, bias = [run.randn(1, 1, 4, 16) for _ in "qkv"], run.randn(4, 4)
    cases = {
        "plain": plain,
        "boolean mask": [*plain, bias > -1],
        "float mask": [*plain, bias],
        "needs a gradient": [x.clone().requires_grad_() for x in plain],
    }
    for name, inputs in cases.items():
        calls = [partial(function, *inputs) for function in FUNCTIONS.values()]
        times = time_interleaved(calls, run.device, run.seconds)
        table.add_row(name, *(f"{time * 1e6:.1f}" for time in times), f"{times[0] / times[-1]:.2f}")
    run.console.print(table)


if __name__ == "__main__":
    main()

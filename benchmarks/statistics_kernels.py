"""Times head_stats against a fused forward and against plain PyTorch, interleaved in one run."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch
from rich.table import Table

import attnhead_ext as ah
from attnhead_ext._accuracy import statistics_errors
from attnhead_ext._timing import time_interleaved
from attnhead_ext._unfused import blockwise_statistics
from command_line import start

ROW_STATISTICS = ("entropy", "max_logit", "argmax", "target_mass")


def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    headings = ("row statistics\n/ forward", "all\n/ forward", "all, speed\nvs PyTorch")
    table = Table("[batch, heads, tokens, dim]", *headings, box=None)
    cases = list(itertools.product((1024, 4096), (64, 128), (False, True)))
    for tokens, dim, causal in run.progress(cases):
        shape = [16 if run.device.type == "cuda" else 1, 8, tokens, dim]
        q, k, v = (run.randn(*shape) for _ in "qkv")
        targets = torch.arange(tokens, device=run.device) // 2
        errors = statistics_errors(q[:1, :1], k[:1, :1], targets, causal=causal)
        if not all(error.passed for error in errors.values()):
            raise SystemExit(f"wrong result for {shape}: {errors}")
        calls: list[Callable[[], object]] = [
            partial(ah.attention, q, k, v, causal=causal),
            partial(ah.head_stats, q, k, targets=targets, causal=causal, stats=ROW_STATISTICS),
            partial(ah.head_stats, q, k, targets=targets, causal=causal),
            partial(blockwise_statistics, q, k, targets, causal),
        ]
        forward, rows, everything, plain = time_interleaved(calls, run.device, run.seconds)
        ratios = (rows / forward, everything / forward, plain / everything)
        table.add_row(f"{shape}{' causal' * causal}", *(f"{ratio:.2f}x" for ratio in ratios))
    run.console.print(table)


if __name__ == "__main__":
    main()

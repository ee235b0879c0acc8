"""What reweighting and spans cost on SmolLM2-135M, beside a plain pass of the attached model."""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from command_line import markdown_table, start

MODEL, TOKENS, REPEATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4000, 3


@torch.no_grad()
def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__), has_device=False)
    heads = ah.attach(model := ah.load(MODEL, dtype=torch.float32))
    ids = torch.randint(1000, 10000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    spans = {f"part {n}": slice(n * TOKENS // 8, (n + 1) * TOKENS // 8) for n in range(8)}
    blocks: dict[str, Callable[[], AbstractContextManager[Any]]] = {
        "plain": nullcontext,
        "reweight of every head": lambda: heads.reweight(heads.names, 4, keys=spans["part 2"]),
        "edit of every head": lambda: heads.edit(heads.names, lambda x, _: x + 1),
        "record of 8 spans alone": lambda: heads.record(spans=spans, stats=[]),
        "record of the default statistics": heads.record,
        "record of both": lambda: heads.record(spans=spans),
    }
    times: dict[str, list[float]] = {name: [] for name in blocks}
    for name, block in [*blocks.items()] * REPEATS:  # in turn, so that all meet the same noise
        began = time.perf_counter()
        with block():
            model(ids)
        times[name].append(time.perf_counter() - began)
    table = markdown_table(f"{TOKENS} tokens", "", "seconds", "over plain")
    for name, own in times.items():
        table.add_row(name, f"{median(own):.2f}", f"{median(own) / median(times['plain']):.2f}x")
    run.console.print(table)


if __name__ == "__main__":
    main()

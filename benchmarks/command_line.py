"""What the timing scripts share: their options, their first line and their progress bar."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import TypeVar

import torch
from rich.box import MARKDOWN
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

Item = TypeVar("Item")


@dataclass(frozen=True)
class Run:
    device: torch.device
    dtype: torch.dtype
    seconds: float
    console: Console

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def progress(self, items: Sequence[Item], title: str = "") -> Iterable[Item]:
        """Refreshed only between items, so that no thread competes with the timings."""
        return track(items, title, auto_refresh=False, transient=True, console=Console(stderr=True))

    def time_long_calls(self, calls: Sequence[Callable[[], Item]]) -> list[tuple[float, Item]]:
        """Each one's median seconds in three rounds, with no warm-up, and its last result."""

        def timed(call: Callable[[], Item]) -> tuple[float, Item]:
            began, result = perf_counter(), call()
            torch.get_device_module(self.device).synchronize(self.device)
            return perf_counter() - began, result

        rounds = [[*map(timed, calls)] for _ in self.progress(range(3))]
        return [(median(x[0] for x in own), own[-1][1]) for own in zip(*rounds, strict=True)]


def markdown_table(title: str, first: str, *headings: str) -> Table:
    columns = (Column(heading, justify="right") for heading in headings)
    return Table(first, *columns, title=title, title_justify="left", box=MARKDOWN)


def start(
    parser: argparse.ArgumentParser, has_device: bool = True
) -> tuple[Run, argparse.Namespace]:
    """Adds the shared options to the parser's own, parses them, and prints what is measured."""
    parser.set_defaults(
        device="cuda" if has_device and torch.cuda.is_available() else "cpu", dtype=None
    )
    if has_device:
        parser.add_argument("--device", choices=("cpu", "cuda"))
        parser.add_argument(
            "--dtype",
            choices=("float16", "bfloat16", "float32", "float64"),
            help="default: float32 on the CPU, bfloat16 on a GPU",
        )
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing; default: 2")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU")

    device, on_cpu = torch.device(options.device), options.device == "cpu"
    dtype = getattr(torch, options.dtype or ("float32" if on_cpu else "bfloat16"))
    console = Console(highlight=False, markup=False, width=170, record=True)
    hardware = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
    console.print(f"torch {torch.__version__}, {hardware}{f', {dtype}' * has_device}")
    torch.manual_seed(0)
    return Run(device, dtype, options.seconds, console), options

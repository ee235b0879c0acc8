"""`attnhead check`: is each kernel family right on this machine, and how fast is it?"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from attnhead_ext import reference
from attnhead_ext._accuracy import (
    Error,
    Function,
    measure_errors,
    statistics_errors,
    value_and_gradients,
)
from attnhead_ext._timing import time_interleaved
from attnhead_ext._unfused import blockwise_statistics, staged_attention, unfused_attention
from attnhead_ext.cli import _hopper
from attnhead_ext.ops import _backend
from attnhead_ext.ops._attention import attention
from attnhead_ext.ops._statistics import head_stats

# Lengths that are no multiple of a tile, with grouped heads: q, then k and v.
_CHECKED_SHAPES = ((2, 4, 113, 64), (2, 2, 203, 64))
_TIMED_SHAPES = {"cpu": (1, 8, 512, 64), "cuda": (4, 16, 2048, 64)}
_SECONDS_PER_TIMING = 0.25


# Ours, and what torch offers for the same job. All are causal.
_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "attention": (
        partial(attention, causal=True),
        partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
    ),
    "staged": (partial(staged_attention, causal=True), partial(unfused_attention, causal=True)),
}
_STATISTICS = "head_stats"  # which has no backward
_STATISTICS_PAIR: tuple[Callable[..., object], ...] = (head_stats, blockwise_statistics)


@dataclass(frozen=True)
class _Family:
    device: torch.device
    dtype: torch.dtype
    function: str
    instruction_set: str = _backend.CPU_INSTRUCTION_SETS[0]

    def __str__(self) -> str:
        where = f"cpu {self.instruction_set}" if self.device.type == "cpu" else str(self.device)
        return f"{where} {self.function} {str(self.dtype).removeprefix('torch.')}"

    def random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(s, generator=generator).to(self.device, self.dtype) for s in shapes]

    def errors(self) -> list[Error]:
        per_query, per_key = _CHECKED_SHAPES
        *inputs, grad = self.random(per_query, per_key, per_key, per_query)
        if self.function == _STATISTICS:
            targets = torch.arange(per_query[2], device=self.device)
            return list(statistics_errors(inputs[0], inputs[1], targets, causal=True).values())
        exact = partial(reference.attention, causal=True)
        return measure_errors(_FUNCTIONS[self.function][0], exact, inputs, grad)

    def speedups(self) -> Iterator[float]:
        """Forward, then forward plus backward."""
        *inputs, grad = self.random(*[_TIMED_SHAPES[self.device.type]] * 4)
        if self.function == _STATISTICS:
            given = (inputs[0], inputs[1])
            options: Any = {
                "targets": torch.arange(grad.shape[2], device=self.device),
                "causal": True,
            }
            yield self._speedup(partial(f, *given, **options) for f in _STATISTICS_PAIR)
            return
        pair = _FUNCTIONS[self.function]
        yield self._speedup(partial(function, *inputs) for function in pair)
        yield self._speedup(partial(value_and_gradients, f, inputs, grad) for f in pair)

    def _speedup(self, calls: Iterable[Callable[[], object]]) -> float:
        ours, theirs = time_interleaved(list(calls), self.device, _SECONDS_PER_TIMING)
        return theirs / ours


def _families() -> Iterator[_Family]:
    for name in _backend.CPU_INSTRUCTION_SETS:
        for function in (*_FUNCTIONS, _STATISTICS):
            yield _Family(torch.device("cpu"), torch.float32, function, name)
    if _backend.BUILT_WITH_CUDA and torch.cuda.is_available():
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            for function in (*_FUNCTIONS, _STATISTICS):
                yield _Family(torch.device("cuda"), dtype, function)


def _cuda_status() -> str:
    if not _backend.BUILT_WITH_CUDA:
        return "CUDA kernels were not built: nvcc was not found when this was installed."
    if torch.version.cuda is None:
        return "CUDA kernels are built but were not run: this torch is CPU-only, so it sees no GPU."
    if not torch.cuda.is_available():
        return "CUDA kernels are built but were not run: no GPU is present."
    return f"CUDA kernels ran on {torch.cuda.get_device_name()}."


def _has_hopper() -> bool:
    if not (_backend.BUILT_WITH_CUDA and torch.cuda.is_available()):
        return False
    with _backend.cuda_kernel("sm80"):
        cuda = _backend.backend_for(torch.empty(0, device="cuda")).cuda
    return cuda is not None and cuda.has_warpgroups()


def check() -> int:
    """Prints one line for each family, and returns the exit status."""
    console = Console(highlight=False, markup=False, width=100)
    table = Table("kernels", box=None, pad_edge=False)
    for heading in ("fwd error", "bwd error", "fwd speed", "fwd+bwd speed", "result"):
        table.add_column(heading, justify="right")

    wrong = []
    for family in _families():
        with (
            console.status(str(family)),
            _backend.cpu_instruction_set(family.instruction_set),
            _backend.cuda_kernel("sm80"),
        ):
            errors, speedups = family.errors(), list(family.speedups())
        passed = all(error.passed for error in errors)
        if not passed:
            wrong.append(str(family))
        found = torch.tensor([error.found for error in errors])  # its max keeps a NaN
        largest = [found.max()] if family.function == _STATISTICS else [found[0], found[1:].max()]
        missing = ["-"] * (2 - len(largest))
        table.add_row(
            str(family),
            *[f"{error:.1e}" for error in largest] + missing,
            *[f"{speedup:.2f}x" for speedup in speedups][: len(largest)] + missing,
            "ok" if passed else "WRONG",
        )

    console.print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads\n")
    console.print(table)
    console.print("\nErrors are the largest difference from the float64 reference.")
    console.print(
        "Speed is against torch: its SDPA for attention, and its plain operators otherwise."
    )
    console.print(f"The CPU uses {_backend.CPU_INSTRUCTION_SETS[0]}.", _cuda_status())
    if _has_hopper():
        with console.status("the Hopper kernels"):
            passed, message = _hopper.try_in_subprocess()
        console.print(message)
        if not passed and os.environ.get(_backend.KERNEL_VARIABLE) == "sm90":
            wrong.append("the Hopper kernels, which are selected")
    if wrong:
        console.print(f"Wrong results from: {', '.join(wrong)}")
    return 1 if wrong else 0

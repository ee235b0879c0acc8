"""Attention over 512 to 4,096 tokens: ours, SDPA, the peers and the arithmetic peak, in turn."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from rich.table import Table
from torch import Tensor

import attnhead_ext as ah
from attention import PASSES, Case
from attnhead_ext import kernels
from attnhead_ext._accuracy import Function, value_and_gradients
from attnhead_ext._timing import time_interleaved
from command_line import Run, markdown_table
from machine import peak_loop
from peers import PEERS

Rates = dict[str, float]  # FLOP/s, by who reached it
Results = dict[tuple[torch.dtype, str], dict[Case, Rates]]  # by dtype and pass

CASES = [
    Case("", 1, 8192 // tokens, tokens, dim, causal)
    for tokens, dim, causal in itertools.product(
        (512, 1100, 2048, 4001), (64, 80, 128), (False, True)
    )
]
_BEST = kernels.CPU_INSTRUCTION_SETS[0]
_FORCES_AVX2 = "avx2" in kernels.CPU_INSTRUCTION_SETS[1:]


def measure_all(run: Run) -> Results:
    results: Results = {}
    for dtype, case in run.progress(
        list(itertools.product((torch.float32, torch.bfloat16), CASES))
    ):
        for name, rates in zip(PASSES, _measure(case, dtype, run), strict=True):
            results.setdefault((dtype, name), {})[case] = rates
    return results


def _measure(case: Case, dtype: torch.dtype, run: Run) -> Iterator[Rates]:
    q, k, v, grad = torch.randn(4, case.batch, case.heads, case.tokens, case.dim).to(dtype)
    ours, sdpa, *_ = case.functions()
    sides = {"ours": (ours, [q, k, v], grad), "SDPA": (sdpa, [q, k, v], grad)}
    peaks = {"peak": peak_loop(_BEST, dtype)}
    if dtype == torch.float32:
        sides["ours in float16"] = (ours, [q.half(), k.half(), v.half()], grad.half())
        if _FORCES_AVX2:
            sides["ours on AVX2"] = (partial(_on_avx2, ours), [q, k, v], grad)
            peaks["AVX2's peak"] = peak_loop("avx2", dtype)
    for name, side in sides.items():
        if name != "SDPA":
            with kernels.cpu_instruction_set("avx2" if "AVX2" in name else _BEST):
                case.check(*side)

    forward: dict[str, Callable[[], object]] = {
        name: partial(f, *x) for name, (f, x, _) in sides.items()
    }
    exact = ah.reference.attention(*(x[:, -1:].double() for x in (q, k, v)), causal=case.causal)
    for name, peer in PEERS.items():
        forward[name] = call = peer(q, k, v, case.causal)
        allowed = max(1e-4, 8 * torch.finfo(dtype).eps)
        torch.testing.assert_close(call()[:, -1:].double(), exact, rtol=0, atol=allowed)
    both: dict[str, Callable[[], object]] = {
        name: partial(value_and_gradients, *sides[name]) for name in sides if "AVX2" not in name
    }
    for calls, work in zip((forward, both), PASSES.values(), strict=True):
        operations = dict.fromkeys(calls, work * case.forward_operations)
        operations |= {name: loop() for name, loop in peaks.items()}
        times = time_interleaved([*calls.values(), *peaks.values()], run.device, run.seconds)
        yield {
            name: count / time
            for (name, count), time in zip(operations.items(), times, strict=True)
        }


def _on_avx2(function: Function, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    with kernels.cpu_instruction_set("avx2"):
        return function(*inputs)


def mean(rates: Sequence[Rates]) -> Rates:
    return {name: geometric_mean(x[name] for x in rates) for name in rates[0]}


def tables(results: Results) -> Iterator[Table]:
    for dtype in dict.fromkeys(dtype for dtype, _ in results):
        forward, both = (results[dtype, name] for name in PASSES)
        rows = {str(case): _columns(forward[case], both[case]) for case in CASES}
        rows["geometric mean"] = mean(list(rows.values()))
        table = markdown_table(f"{dtype}. Rates are in GFLOP/s.", "shape", *rows["geometric mean"])
        for name, row in rows.items():
            table.add_row(name, *itertools.starmap(_formatted, row.items()))
        yield table


def _columns(forward: Rates, both: Rates) -> dict[str, float]:
    ours = forward["ours"]
    columns = {
        "forward": ours / 1e9,
        "of peak": ours / forward["peak"],
        "vs SDPA": ours / forward["SDPA"],
        "vs faster peer": ours / max(forward[name] for name in PEERS),
        "with backward": both["ours"] / 1e9,
        "then of peak": both["ours"] / both["peak"],
        "then vs SDPA": both["ours"] / both["SDPA"],
    }
    if "ours in float16" in forward:
        columns["float16 vs this"] = forward["ours in float16"] / ours
    if "ours on AVX2" in forward:
        columns["AVX2, of its peak"] = forward["ours on AVX2"] / forward["AVX2's peak"]
    return columns


def _formatted(heading: str, value: float) -> str:
    return (
        f"{value:.0%}"
        if "peak" in heading
        else f"{value:.2f}x"
        if "vs" in heading
        else f"{value:.0f}"
    )

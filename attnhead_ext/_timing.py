"""Timing several functions fairly against one another."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_FEWEST_ROUNDS = 3
_SHORTEST_SAMPLE = 0.01  # seconds; a sample repeats a call until the clock's cost is nothing


def time_interleaved(
    functions: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[float]:
    """The median seconds of a call to each. They take turns, so that drift hits all alike."""

    def sample(function: Callable[[], object], calls: int) -> float:
        wait = torch.get_device_module(device).synchronize
        # Only the second run counts. The first pays for the cache and heap that another left.
        for _ in range(2):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait(device)
        return (time.perf_counter() - start) / calls

    calls = [int(_SHORTEST_SAMPLE / sample(function, 1)) + 1 for function in functions]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(list(map(sample, functions, calls)))
    return [statistics.median(times) for times in zip(*rounds, strict=True)]

"""How much of a GPU a launch keeps busy, from the launcher's own schedule. No kernel runs."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

import attnhead_ext as ah
import emulator
from attnhead_ext._accuracy import value_and_gradients
from machine_code import short_name
from model_shapes import MODEL_SHAPES

MULTIPROCESSORS = (108, 132)  # of an A100 and an H100


class Launch(NamedTuple):
    kernel: str
    tile: tuple[int, int]  # queries, keys
    tasks: list[list[int]]  # in the order that they start: the iterations of each one's tiles
    busy_share: float


@dataclass(frozen=True)
class Call:
    """A causal one."""

    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int
    deterministic: bool = False

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.heads} / {self.kv_heads}, {self.tokens}, {self.dim}"
        order = ", deterministic" * self.deterministic
        return f"{str(self.dtype).removeprefix('torch.')}: {sizes}{order}"

    def run(self) -> None:
        q, k = (
            torch.empty(self.batch, heads, self.tokens, self.dim, dtype=self.dtype)
            for heads in (self.heads, self.kv_heads)
        )
        attend = partial(
            ah.flash_attn.flash_attn_func, causal=True, deterministic=self.deterministic
        )
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        value_and_gradients(attend, [q, k, k], q)

    def launches(self, architecture: int, multiprocessors: int | None) -> list[Launch]:
        """Forward's and backward's."""
        kernel = "sm90" if architecture == 90 else "sm80"
        with (
            emulator.emulating(architecture, kernel=kernel, multiprocessors=multiprocessors),
            emulator.counting(running=False) as launched,
        ):
            self.run()
        found = []
        for name, own in groupby(launched, key=lambda launch: short_name(launch.kernel)):
            if name.endswith(("_forward", "_backward")):
                launches = list(own)
                rounds = [emulator.load().TaskSteps(launch.parameters) for launch in launches]
                share = busy_share([x.tasks for x in rounds], launches[0].multiprocessors)
                tile = (rounds[0].tile_queries, rounds[0].tile_keys)
                found.append(Launch(name, tile, [task for x in rounds for task in x.tasks], share))
        return found


CALLS = [Call(x.dtype, batch, *x[1:]) for x in MODEL_SHAPES for batch in (1, 4)]
# So long that dQ's sums have room for only one copy, or a few.
CALLS += [Call(torch.bfloat16, 1, *x, 32768, 128, True) for x in ((32, 8), (4, 1))]


def busy_share(launches: Iterable[Iterable[Sequence[int]]], multiprocessors: int) -> float:
    """The tiles' iterations, over multiprocessors x finishing time.

    Each task goes to the multiprocessor that is free first, which runs one at a time. Setting up a
    tile takes as long as one more iteration, and is no work. A launch waits for the one before.
    """
    end = work = 0
    for tasks in launches:
        free_at = [end] * multiprocessors
        for tiles in tasks:
            heapq.heapreplace(free_at, free_at[0] + sum(tiles) + len(tiles))
            work += sum(tiles)
        end = max(free_at)
    return work / (multiprocessors * end)

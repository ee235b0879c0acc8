"""What a cache is to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from attnhead_ext.capture import Layer
from attnhead_ext.compat import stored
from attnhead_ext.probing import HeadTable, grid_of, head_table


@stored
class CachePlan(NamedTuple):
    """For one layer."""

    heads: tuple[int, ...]  # the numbers of those that it has
    in_int8: bool
    # The places of the heads whose KV heads keep every token, or None for all. The others keep the
    # first `keep_first`, and the `window` latest.
    whole: Sequence[int] | None = None
    window: int = 0
    keep_first: int = 0
    rotary_share: float = 1  # of K's channels, if rotary positions turn only the first
    is_sliding: bool = False  # in the cache that the model would make


@stored
@dataclass
class KeptTable:
    layers: list[Layer]  # as they were when the cache was made
    numbers: list[int]

    def __call__(self, shares: Sequence[Tensor]) -> HeadTable:
        grid = grid_of(self.layers, dict(zip(self.numbers, shares, strict=True)))
        note = (
            "The share of the tokens seen that each head still has. A group's heads share theirs."
        )
        return head_table(grid, "kept", note)

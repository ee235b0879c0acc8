"""Choosing the heads to remove: by importance, in rounds (Michel et al. 2019), or at random."""

from typing import Any

import torch
from torch import Tensor

from attnhead_ext.cli import _session
from attnhead_ext.cli._task import Batch


class Ranking:
    def __init__(self, heads: Any, even: bool) -> None:
        self._heads, self._even = heads, even
        self._tables: dict[int, Tensor] = {}  # by the count of heads that each was measured for

    def rank(self, batches: list[Batch], count: int, rounds: int, normalize: bool) -> None:
        """Each round ranks again, without the heads that the one before chose."""
        removed: list[str] = []
        for number in range(1, rounds + 1):
            so_far = count * number // rounds
            if so_far < count and len(self.at_random(so_far, 0)) == len(removed):
                continue
            shown = _session.progress(batches, f"ranking heads, round {number} of {rounds}")
            with self._heads.ablate(removed):
                self._tables[so_far] = self._heads.importance(shown, normalize=normalize)
            removed = self.by_importance(so_far)

    def by_importance(self, count: int) -> list[str]:
        measured_for = min((x for x in self._tables if x >= count), default=max(self._tables))
        return self._weakest(self._tables[measured_for], count)

    def at_random(self, count: int, seed: int) -> list[str]:
        if not self._even:
            return list(self._heads.random(count, seed=seed))
        layers = self._heads._attached.layers
        shape = len(layers), max(layer.built for layer in layers)
        return self._weakest(
            torch.rand(shape, generator=torch.Generator().manual_seed(seed)), count
        )

    def _weakest(self, table: Tensor, count: int) -> list[str]:
        share, layers = count / len(self._heads.names), self._heads._attached.layers
        if self._even:  # to the nearest head, so that 33% of 9 is 3
            each = max(len(layer.heads) for layer in layers)
            share = round(share * each) / each
        return list(self._heads.weakest(table, share, even=self._even))

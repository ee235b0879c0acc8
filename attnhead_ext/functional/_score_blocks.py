"""The blocks of scores that a `score_mod` gets at once, with only visible pairs in them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.spec import CELL_KEYS, CELL_QUERIES, HIDDEN, SHOWN, Problem

_SCORES_PER_BLOCK = {"cpu": 1 << 21, "cuda": 1 << 24}  # to stay in the cache, or to fill a GPU
# Few rows leave room for several heads, which share what is computed from i and j alone.
_FEWEST_ROWS = CELL_QUERIES


class ScoreBlock(NamedTuple):
    queries: tuple[slice, slice, slice]  # of [batch, heads, queries]
    kv_heads: tuple[slice, slice]
    keys: slice | Tensor  # those of the cells that some of its queries see
    indices: list[Tensor]  # b, h, i and j, which broadcast to the scores
    shown: Tensor | None

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> list[Tensor]:
        per_key = (x[self.kv_heads][:, :, self.keys] for x in (k, v))
        return [x.detach().to(dtype) for x in (q[self.queries], *per_key)]

    def visible_only(self, scores: Tensor) -> list[Tensor]:
        """Fresh copies of a score_mod's arguments, in which a visible pair stands in for each
        hidden one. The function may be undefined there, and 0 * NaN would reach its gradients."""
        if (shown := self.shown) is None:
            return [scores, *map(Tensor.clone, self.indices)]
        # [batch, heads, 1, 1], or 1 where the mask is shared: where each one's stand-in lies.
        has_any, pair = shown.flatten(2).view(torch.uint8).max(2)
        batch, heads, _, keys = shown.shape
        is_own, spare = has_any.bool()[..., None, None], has_any.argmax(keepdim=True)
        pair = pair.where(has_any.bool(), pair.take(spare))[..., None, None]
        b, h = (torch.arange(n, device=shown.device) for n in scores.shape[:2])
        b, h = b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1)
        b = b if batch == 1 else b.where(is_own, spare // heads)
        h = h if heads == 1 else h.where(is_own, spare % heads)
        place = (b, h, pair // keys, pair % keys)
        b, h, i, j = (x.take(own) for x, own in zip(self.indices, place, strict=True))
        i, j = self.indices[2].where(shown, i), self.indices[3].where(shown, j)
        return [scores.where(shown, scores.detach()[place]), b, h, i, j]


def blocks_of(problem: Problem) -> Iterator[ScoreBlock]:
    (batch, heads, queries, _), keys, device = problem.q.shape, problem.keys, problem.q.device
    budget, group = _SCORES_PER_BLOCK[device.type], heads // problem.kv_heads
    # Each size fills what the ones before it leave. Heads are whole groups, or part of one.
    rows = min(queries, max(_FEWEST_ROWS, budget // (keys * heads)), max(16 * budget // keys, 1))
    some_heads = min(max(budget // (rows * keys), 1), heads)
    some_heads = some_heads // group * group or math.gcd(some_heads, group)
    entries = max(budget // (rows * keys * heads), 1)
    indices = [torch.arange(n, device=device) for n in (batch, heads, queries, keys)]
    steps = ((batch, entries), (queries, rows), (heads, some_heads))
    for b, i, h in itertools.product(
        *([slice(x, min(x + n, size)) for x in range(0, size, n)] for size, n in steps)
    ):
        kv_heads = b, slice(h.start // group, -(-h.stop // group))
        j, shown = (
            (slice(None), None) if problem.mask_cells is None else _live_keys(problem, b, h, i)
        )
        own = (indices[0][b], indices[1][h], indices[2][i], indices[3][j])
        if len(own[3]) and (shown is None or shown.any()):
            spread = [
                x.view([-1 if dim == at else 1 for dim in range(4)]) for at, x in enumerate(own)
            ]
            yield ScoreBlock((b, h, i), kv_heads, j, spread, shown)


def _live_keys(problem: Problem, b: slice, h: slice, i: slice) -> tuple[Tensor, Tensor | None]:
    """The keys that these queries may see, and unless they see them all, which."""
    cells, bits = problem.mask_cells, problem.mask_bits
    assert cells is not None
    assert bits is not None
    rows = slice(i.start // CELL_QUERIES, -(-i.stop // CELL_QUERIES))
    cells = cells[
        b if len(cells) > 1 else slice(None), h if cells.shape[1] > 1 else slice(None), rows
    ]
    live = (cells != HIDDEN).flatten(0, 2).any(0)
    keys = live.repeat_interleave(CELL_KEYS)[: problem.keys].nonzero()[:, 0]
    cells = cells[..., live]
    if (cells == SHOWN).all():
        return keys, None
    shown = spec.unpacked(cells, bits)[:, :, i.start % CELL_QUERIES :]
    return keys, shown[:, :, : i.stop - i.start, : len(keys)]

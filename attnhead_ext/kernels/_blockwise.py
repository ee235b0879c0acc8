"""Attention on the staged kernels, one block of queries at a time, so that memory stays linear.

This serves whatever the fused CUDA kernels do not. Scores stay in the arithmetic dtype, and every
sum has a fixed order. The kernels skip the cells of a block that no query sees.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext.kernels import _outputs, _splits
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._outputs import (
    Backward,
    Gradients,
    KeyStatistic,
    QueryStatistics,
    Results,
)
from attnhead_ext.spec import Problem, with_even_groups

_SCORES_PER_BLOCK = 1 << 24  # enough to fill a GPU, and 64 MiB in float32
_PRODUCT_COLUMNS = 64  # of a thread block's tile, which has one cell's rows


class QueryBlock(NamedTuple):
    """What each kernel of a block is given. See BlockParams in csrc/common/params.h."""

    problem: Problem
    mask_summary: Tensor | None
    first_query: int
    end_query: int
    live: Tensor


class BlockGradients(NamedTuple):
    """The kernel reads the first two, and writes the others."""

    grad_pattern: Tensor
    grad_lse: Tensor | None
    grad_scores: Tensor
    grad_logits: Tensor | None


class Block:
    """Some queries of a problem that is not packed, and the map of their live cells."""

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        mask_summary: Tensor | None,
        queries: range,
        map_heads: int,
    ) -> None:
        assert backend.cuda is not None
        self.problem, self.queries = problem, slice(queries.start, queries.stop)
        self.shape = (*problem.q.shape[:-2], len(queries), problem.k.shape[-2])
        self._backend = backend
        self._cuda, self._cells = backend.cuda, backend.cuda.LiveCells
        cells = [-(-size // self._cuda.live_cell) for size in self.shape[-2:]]
        self.live = problem.q.new_empty((*self.shape[:-3], map_heads, *cells), dtype=torch.uint8)
        self._block = QueryBlock(problem, mask_summary, queries.start, queries.stop, self.live)
        self._cuda.find_live_cells(self._block)

    def new(self, dtype: torch.dtype) -> Tensor:
        """For a number on each of the block's query-key pairs."""
        return self.problem.q.new_empty(self.shape, dtype=dtype)

    def dot_products(self, per_query: Tensor, per_key: Tensor, out: Tensor, scale: float) -> Tensor:
        """out = scale * per_query @ per_key.mT, as in Q K^T and dO V^T"""
        mapped = self._cells.of_out
        self._cuda.live_product(per_query, per_key.mT, out, self.live, scale, False, mapped)
        return out

    def sum_keys(self, pairs: Tensor, per_key: Tensor, out: Tensor, scale: float) -> None:
        """out = scale * pairs @ per_key, as in P V and dS K"""
        tiles = self.live.shape[:-1].numel() * -(-out.shape[-1] // _PRODUCT_COLUMNS)
        splits = _splits.of_keys(self._backend, self.shape[-1], tiles)
        if splits > 1:
            out.copy_(self.sum_keys_in_splits(pairs, per_key, scale, splits))
        else:
            mapped = self._cells.of_left
            self._cuda.live_product(pairs, per_key, out, self.live, scale, False, mapped)

    def sum_keys_in_splits(
        self, pairs: Tensor, per_key: Tensor, scale: float, splits: int
    ) -> Tensor:
        """Each split is a head of the product, whose map has only every splits-th cell of keys."""
        cell, split = (torch.arange(n, device=pairs.device) for n in (self.live.shape[-1], splits))
        dealt = (self.live.unsqueeze(-3) * (cell % splits == split[:, None, None])).flatten(-4, -3)
        shape = (*pairs.shape[:-2], splits, pairs.shape[-2], per_key.shape[-1])
        parts = pairs.new_empty(shape, dtype=self.problem.arithmetic)
        mapped = self._cells.of_left
        self._cuda.live_product(pairs, per_key, parts.flatten(-4, -3), dealt, scale, False, mapped)
        return parts.sum(-3)

    def sum_queries(self, pairs: Tensor, per_query: Tensor, out: Tensor, scale: float) -> None:
        """out += scale * pairs.mT @ per_query, as in P^T dO and dS^T Q"""
        mapped = self._cells.of_left_transposed
        self._cuda.live_product(pairs.mT, per_query, out, self.live, scale, True, mapped)

    def scores(self) -> Tensor:
        q, k = self.problem.q[..., self.queries, :], self.problem.k
        return self.dot_products(q, k, self.new(self.problem.arithmetic), self.problem.scale)

    def pattern(self, scores: Tensor, lse: Tensor | None) -> Tensor:
        pattern = self.new(self.problem.q.dtype)
        self._cuda.block_weights(self._block, scores, pattern, lse)
        return pattern

    def statistics(self, per_query: QueryStatistics, pattern: Tensor | None) -> None:
        """Fills in the block's rows of the results, and the live cells of `pattern`."""
        self._cuda.block_statistics(self._block, self.scores(), pattern, per_query)

    def gradients(
        self, grad_pattern: Tensor, grad_lse: Tensor | None, grad_logits: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the pattern and dS, and fills in `grad_logits`."""
        pattern, grad_scores = self.new(self.problem.q.dtype), self.new(self.problem.q.dtype)
        gradients = BlockGradients(grad_pattern, grad_lse, grad_scores, grad_logits)
        self._cuda.block_gradients(self._block, self.scores(), pattern, gradients)
        return pattern, grad_scores


def forward(backend: Backend, problem: Problem, results: Results) -> None:
    out, lse, row_state = results
    if row_state is not None:
        row_state.zero_()  # backward takes each softmax again
    for block, rows, _ in _blocks(backend, with_even_groups(problem)):
        pattern = block.pattern(block.scores(), _part(lse, rows))
        block.sum_keys(pattern, block.problem.v, out[..., rows, :], 1.0)
        if row_state is not None and row_state.shape[-1] > 2:
            block.sum_keys(pattern, block.problem.v, row_state[..., rows, 2:], 1.0)
        del pattern  # before the next block allocates its own


def statistics(
    backend: Backend, problem: Problem, per_query: QueryStatistics, per_key: KeyStatistic | None
) -> None:
    for block, rows, keys in _blocks(backend, problem):
        first = rows.start - block.queries.start
        sequence = slice(first, first + block.problem.q.shape[-2])
        own = QueryStatistics(*(_part(x, sequence) for x in per_query))
        if per_key is None:
            block.statistics(own, None)
        else:
            _include_keys(block, own, per_key.values[..., keys], per_key.takes_max)


def _include_keys(
    block: Block, per_query: QueryStatistics, values: Tensor, takes_max: bool
) -> None:
    pattern = block.new(block.problem.arithmetic)
    block.statistics(per_query, pattern.zero_() if takes_max else pattern)
    if takes_max:
        values.copy_(values.maximum(pattern.amax(-2)))
    else:
        ones = pattern.new_ones(*pattern.shape[:-1], 1)
        block.sum_queries(pattern, ones, values[..., None], 1.0)


def backward(backend: Backend, problem: Problem, given: Backward) -> Gradients:
    sums = _outputs.zeroed_sums(problem)
    for block, rows, keys in _blocks(backend, problem):
        _add_gradients(block, given, sums, rows, keys)
    return _outputs.rounded(problem, sums)


def _add_gradients(
    block: Block, given: Backward, sums: Gradients, rows: slice, keys: slice
) -> None:
    problem, (grad_q, grad_k, grad_v) = block.problem, sums
    grad_out = given.grad_out[..., rows, :]
    grad_logits = None if given.grad_mask is None else block.new(problem.arithmetic).zero_()
    pattern, grad_scores = block.gradients(
        block.dot_products(grad_out, problem.v, block.new(problem.arithmetic), 1.0),
        _part(given.grad_lse, rows),
        grad_logits,
    )
    q = problem.q[..., block.queries, :]
    block.sum_keys(grad_scores, problem.k, grad_q[..., rows, :], problem.scale)
    block.sum_queries(grad_scores, q, grad_k[..., keys, :], problem.scale)
    block.sum_queries(pattern, grad_out, grad_v[..., keys, :], 1.0)
    if given.grad_mask is not None and grad_logits is not None:
        own = given.grad_mask if given.grad_mask.shape[-2] == 1 else given.grad_mask[..., rows, :]
        own += grad_logits.sum_to_size(own.shape)


def _part(per_row: Tensor | None, rows: slice) -> Tensor | None:
    return None if per_row is None else per_row[..., rows]


def _blocks(backend: Backend, whole: Problem) -> Iterator[tuple[Block, slice, slice]]:
    """Each block, with the rows of the whole problem's q and k that it has."""
    assert backend.cuda is not None
    step = backend.cuda.live_cell
    for problem, sequence, keys in whole.sequences():
        heads, queries, _ = problem.q.shape[-3:]
        scores_per_step = problem.q.shape[:-2].numel() * max(problem.k.shape[-2], 1) * step
        size = max(_SCORES_PER_BLOCK // scores_per_step, 1) * step
        mask_summary = backend.cuda.mask_summary(problem) if queries else None
        for first in range(0, queries, size):
            own = range(queries)[first : first + size]
            rows = slice(sequence.start + own.start, sequence.start + own.stop)
            yield Block(backend, problem, mask_summary, own, heads), rows, keys

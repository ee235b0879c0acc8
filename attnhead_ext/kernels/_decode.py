"""Attention for a few queries over many keys, and on CUDA for any number of them over pages.

The heads that share a KV head become the rows of one matrix, so that it is read once. The keys are
dealt out in turn to several splits, so that a small batch still fills the processor. How many keys
are in use is known only on the device.
"""

from math import prod

from torch import Tensor

from attnhead_ext.kernels import _masks, _splits
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._blockwise import Block
from attnhead_ext.kernels._outputs import Results
from attnhead_ext.spec import Problem, with_even_groups

_ROWS_PER_TASK = 64  # as in csrc/common/decode_task.h


def fused(backend: Backend, problem: Problem, results: Results) -> None:
    splits = _splits_of(backend, problem)
    if splits == 1 and backend.cuda is None:  # the CPU then has nothing to join
        return backend.kernels.decode(problem, _masks.summary(backend, problem), results, None)
    partials = _new_partials(problem, splits)
    backend.kernels.decode(problem, _masks.summary(backend, problem), results, partials)


def row_by_row(backend: Backend, problem: Problem, results: Results) -> None:
    assert backend.cuda is not None
    partials = _new_partials(problem, _splits_of(backend, problem))
    backend.cuda.decode_rows(problem, _masks.summary(backend, problem), results, partials)


def on_stages(backend: Backend, problem: Problem, results: Results) -> None:
    problem = with_even_groups(problem)
    q, k, v = problem.q, problem.k, problem.v
    *batch, kv_heads, _, _ = v.shape
    queries, splits = q.shape[-2], _splits_of(backend, problem)
    rows = q.shape[-3] // kv_heads * queries

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.reshape(*batch, kv_heads, rows, tensor.shape[-1])

    block = Block(backend, problem, _masks.summary(backend, problem), range(queries), kv_heads)
    scores = block.new(problem.arithmetic)
    block.dot_products(by_group(q), k, by_group(scores), problem.scale)
    pattern = block.pattern(scores, results.lse)

    sums = block.sum_keys_in_splits(by_group(pattern), v, 1.0, splits)
    results.out.copy_(sums.view(results.out.shape))


def _new_partials(problem: Problem, splits: int) -> Tensor:
    *matrices, queries, _ = problem.q.shape
    shape = (*matrices, queries * splits, problem.v.shape[-1] + 2)
    return problem.q.new_empty(shape, dtype=problem.arithmetic)


def _splits_of(backend: Backend, problem: Problem) -> int:
    if (keys := problem.keys) < 2 * _splits.FEWEST_KEYS_PER_SPLIT:  # a tiny call has no time
        return 1
    *batch, heads, queries, _ = problem.q.shape
    kv_heads = problem.kv_heads
    row_tiles = -(-heads * queries // (kv_heads * _ROWS_PER_TASK))
    return _splits.of_keys(backend, keys, prod(batch) * kv_heads * row_tiles)

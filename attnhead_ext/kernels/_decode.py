"""Attention for a few queries over many keys.

The heads that share a KV head become the rows of one matrix, so that it is read once. The keys are
dealt out in turn to several splits, so that a small batch still fills the processor. How many keys
are in use is known only on the device.
"""

from math import prod

from torch import Tensor

from attnhead_ext.kernels import _splits
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._blockwise import Block
from attnhead_ext.kernels._outputs import Results
from attnhead_ext.spec import Problem, with_even_groups

_ROWS_PER_TASK = 64  # as in csrc/common/decode_task.h


def fused(backend: Backend, problem: Problem, results: Results) -> None:
    backend.kernels.decode(problem, results)


def row_by_row(backend: Backend, problem: Problem, results: Results) -> None:
    """For pages that tensor cores cannot take, with any number of queries."""
    assert backend.cuda is not None
    backend.cuda.decode_rows(problem, results)


def on_stages(backend: Backend, problem: Problem, results: Results) -> None:
    assert backend.cuda is not None
    problem = with_even_groups(problem)
    q, k, v = problem.q, problem.k, problem.v
    *batch, kv_heads, _, _ = v.shape
    queries = q.shape[-2]
    rows = q.shape[-3] // kv_heads * queries
    tasks = prod(batch) * kv_heads * -(-rows // _ROWS_PER_TASK)
    splits = _splits.of_keys(backend, problem.keys, tasks)

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.reshape(*batch, kv_heads, rows, tensor.shape[-1])

    block = Block(backend, problem, backend.cuda.mask_summary(problem), range(queries), kv_heads)
    scores = block.new(problem.arithmetic)
    block.dot_products(by_group(q), k, by_group(scores), problem.scale)
    pattern = block.pattern(scores, results.lse)

    sums = block.sum_keys_in_splits(by_group(pattern), v, 1.0, splits)
    results.out.copy_(sums.view(results.out.shape))

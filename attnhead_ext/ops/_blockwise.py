"""Attention on the staged kernels, one block of queries at a time, so that memory stays linear.

This serves whatever the fused CUDA kernels do not. Scores stay in the arithmetic dtype, and every
sum has a fixed order.
"""

from collections.abc import Iterator

from torch import Tensor

from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Gradients, Problem

_SCORES_PER_BLOCK = 1 << 24  # enough to fill a GPU, and 64 MiB in float32
_QUERY_STEP = 128  # the rows of a product kernel's tile
_KEY_STEP = 8  # keeps a block's rows 16-byte aligned


def forward(backend: Backend, problem: Problem) -> tuple[Tensor, Tensor]:
    out = problem.new_out()
    for queries, _, block in _blocks(problem):
        backend.product(_pattern(backend, block), block.v, out[..., queries, :])
    # Backward takes each softmax again, so it reads no row state.
    return out, problem.new_row_state().zero_()


def backward(backend: Backend, problem: Problem, grad: Tensor) -> Gradients:
    grad_q, grad_k, grad_v = sums = problem.zeroed_sums()
    for queries, keys, block in _blocks(problem):
        grad_out = grad[..., queries, :]
        pattern = _pattern(backend, block)
        grad_pattern = backend.product(grad_out, block.v.mT, _new_scores(block))
        grad_scores = backend.softmax_backward(
            pattern, grad_pattern, pattern.new_empty(pattern.shape)
        )
        backend.product(grad_scores, block.k, grad_q[..., queries, :], block.scale)
        backend.product(grad_scores.mT, block.q, grad_k[..., keys, :], block.scale, accumulate=True)
        backend.product(pattern.mT, grad_out, grad_v[..., keys, :], accumulate=True)
        del pattern, grad_pattern, grad_scores  # before the next block allocates its own
    return problem.rounded(sums)


def _blocks(problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
    """Each block's queries, the keys that they may see, and the smaller problem of the two."""
    q, k, v, mask, scale, diagonal = problem
    scores_per_step = q.shape[:-2].numel() * max(k.shape[-2], 1) * _QUERY_STEP
    size = max(_SCORES_PER_BLOCK // scores_per_step, 1) * _QUERY_STEP
    for first in range(0, q.shape[-2], size):
        seen = max(first + size + diagonal, 0)
        queries, keys = slice(first, first + size), slice(seen + -seen % _KEY_STEP)
        block_mask = None if mask is None else mask[..., queries, keys]
        tensors = q[..., queries, :], k[..., keys, :], v[..., keys, :]
        yield queries, keys, Problem(*tensors, block_mask, scale, diagonal + first)


def _new_scores(block: Problem) -> Tensor:
    return block.q.new_empty((*block.q.shape[:-1], block.k.shape[-2]), dtype=block.arithmetic)


def _pattern(backend: Backend, block: Problem) -> Tensor:
    scores = backend.product(block.q, block.k.mT, _new_scores(block), block.scale)
    return backend.softmax(scores, block.mask, block.q.new_empty(scores.shape), block.diagonal)

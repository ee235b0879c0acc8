"""Attention for a few queries over many keys.

The heads that share a KV head become the rows of one matrix, so that it is read once. The keys are
dealt out in turn to several splits, so that a small batch still fills the processor. How many keys
are in use is known only on the device.
"""

import torch
from torch import Tensor

from attnhead_ext.ops._backend import MAX_LENGTH, Backend
from attnhead_ext.ops._blockwise import Block
from attnhead_ext.ops._problem import Problem, Results

_MOST_QUERIES = 8
_FEWEST_KEYS_PER_SPLIT = 256
_MOST_SPLITS = 256
FEWEST_KEYS_TO_SPLIT = 2 * _FEWEST_KEYS_PER_SPLIT


def fits(problem: Problem) -> bool:
    return fits_shape(problem.q.shape) and problem.seeds is None and problem.query_spans is None


def fits_shape(of_q: torch.Size) -> bool:
    return of_q[-2] <= _MOST_QUERIES and of_q[-3] * of_q[-2] <= MAX_LENGTH


def fused(backend: Backend, problem: Problem, results: Results) -> None:
    splits, partials = _splits(backend, problem), None
    if splits > 1 or backend.cuda is not None:
        *matrices, queries, _ = problem.q.shape
        shape = (*matrices, queries * splits, problem.v.shape[-1] + 2)
        partials = problem.q.new_empty(shape, dtype=problem.arithmetic)
    backend.kernels.decode(problem.exported(backend), backend.handles(*results, None, partials))


def on_stages(backend: Backend, problem: Problem, results: Results) -> None:
    q, k, v = problem[:3]
    *batch, kv_heads, _, value_dim = v.shape
    queries, splits = q.shape[-2], _splits(backend, problem)
    rows = q.shape[-3] // kv_heads * queries

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.reshape(*batch, kv_heads, rows, tensor.shape[-1])

    block = Block(backend, problem, problem.exported(backend), range(queries), kv_heads)
    scores = block.new(problem.arithmetic)
    block.pair_up(by_group(q), k, by_group(scores), problem.scale)
    pattern = block.pattern(scores, results.lse)

    # Each split is a head of the product, whose map has only that split's cells.
    cell, split = (torch.arange(count, device=q.device) for count in (block.live.shape[-1], splits))
    dealt = (block.live * (cell % splits == split[:, None])).flatten(-3, -2).unsqueeze(-2)
    parts = q.new_empty((*batch, kv_heads, splits, rows, value_dim), dtype=problem.arithmetic)
    block.sum_keys(by_group(pattern), v, parts.flatten(-4, -3), 1.0, dealt)
    results.out.copy_(parts.sum(-3).view(results.out.shape))


def _splits(backend: Backend, problem: Problem) -> int:
    shape = problem.k.shape
    most = min(shape[-2] // _FEWEST_KEYS_PER_SPLIT, _MOST_SPLITS)
    return 1 if most <= 1 else min(most, -(-backend.kernels.busy_tasks() // shape[:-2].numel()))

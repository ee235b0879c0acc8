"""Attention for a few queries over many keys.

The heads that share a KV head become the rows of one matrix, so that it is read once. The keys are
dealt out in turn to several splits, so that a small batch still fills the processor. How many keys
are in use is known only on the device.
"""

import torch
from torch import Tensor

from attnhead_ext.kernels import _masks
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._blockwise import Block
from attnhead_ext.kernels._outputs import Results
from attnhead_ext.spec import Problem

_FEWEST_KEYS_PER_SPLIT = 256
_MOST_SPLITS = 256


def fused(backend: Backend, problem: Problem, results: Results) -> None:
    splits = _splits(backend, problem)
    if splits == 1 and backend.cuda is None:  # the CPU then has nothing to join
        return backend.kernels.decode(problem, None, results, None)
    *matrices, queries, _ = problem.q.shape
    shape = (*matrices, queries * splits, problem.v.shape[-1] + 2)
    partials = problem.q.new_empty(shape, dtype=problem.arithmetic)
    backend.kernels.decode(problem, _masks.summary(backend, problem), results, partials)


def on_stages(backend: Backend, problem: Problem, results: Results) -> None:
    q, k, v = problem.q, problem.k, problem.v
    *batch, kv_heads, _, value_dim = v.shape
    queries, splits = q.shape[-2], _splits(backend, problem)
    rows = q.shape[-3] // kv_heads * queries

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.reshape(*batch, kv_heads, rows, tensor.shape[-1])

    block = Block(backend, problem, _masks.summary(backend, problem), range(queries), kv_heads)
    scores = block.new(problem.arithmetic)
    block.dot_products(by_group(q), k, by_group(scores), problem.scale)
    pattern = block.pattern(scores, results.lse)

    # Each split is a head of the product, whose map has only that split's cells.
    cell, split = (torch.arange(count, device=q.device) for count in (block.live.shape[-1], splits))
    dealt = (block.live * (cell % splits == split[:, None])).flatten(-3, -2).unsqueeze(-2)
    parts = q.new_empty((*batch, kv_heads, splits, rows, value_dim), dtype=problem.arithmetic)
    block.sum_keys(by_group(pattern), v, parts.flatten(-4, -3), 1.0, dealt)
    results.out.copy_(parts.sum(-3).view(results.out.shape))


def _splits(backend: Backend, problem: Problem) -> int:
    shape = problem.k.shape
    most = shape[-2] // _FEWEST_KEYS_PER_SPLIT
    if most <= 1:
        return 1
    return min(most, _MOST_SPLITS, -(-backend.kernels.busy_tasks() // shape[:-2].numel()))

"""The memory that fused backward on CUDA adds its gradients up in."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext.kernels import _splits
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.spec import Problem

_ROW_TERMS = 4
_MOST_FLOATS_IN_COPIES = 1 << 27  # of dQ's sums: 512 MiB


class Workspace(NamedTuple):
    """See Workspace in csrc/common/params.h."""

    row_terms: Tensor
    q_sums: Tensor
    k_sums: Tensor | None
    v_sums: Tensor | None
    head_splits: int
    key_splits: int
    rounds: int


def new_workspace(backend: Backend, problem: Problem, on_hopper: bool) -> Workspace:
    """With deterministic algorithms on, no two splits add to the same sums at once.

    Each has a copy of its own, as far as dQ's copies fit. Beyond that, several take turns at one.
    """
    cuda, q = backend.cuda, problem.q
    assert cuda is not None
    *batch, heads, queries, dim = q.shape
    kv_heads, keys, value_dim = problem.v.shape[-3:]
    group, multiprocessors = heads // kv_heads, cuda.multiprocessors()
    tasks = math.prod(batch) * kv_heads
    per_query, per_key = (cuda.sums_shape(rows, dim, value_dim) for rows in (queries, keys))
    tile = cuda.backward_key_tile(dim, value_dim, q.dtype == torch.float32, on_hopper)
    key_tiles = -(-keys // tile)

    if problem.needs_fixed_order:
        head_splits = kv_copies = _splits.of_group(group, tasks, multiprocessors, False)
        key_splits = _splits.of_key_tiles(key_tiles, tasks * head_splits, multiprocessors)
        most_copies = max(_MOST_FLOATS_IN_COPIES // (tasks * group * math.prod(per_query)), 1)
        rounds = -(-key_splits // most_copies)
        q_copies = -(-key_splits // rounds)
    else:
        head_splits = _splits.of_group(group, tasks * key_tiles, multiprocessors, problem.causal)
        key_splits, rounds, q_copies, kv_copies = 0, 1, 1, 1

    k_sums = v_sums = None
    if head_splits > 1 or rounds > 1:
        shape = (2, *batch, kv_heads * kv_copies, *per_key)
        k_sums, v_sums = q.new_zeros(shape, dtype=torch.float32)
    row_terms = q.new_empty((*batch, heads, queries, _ROW_TERMS), dtype=torch.float32)
    q_sums = q.new_zeros((*batch, heads * q_copies, *per_query), dtype=torch.float32)
    return Workspace(row_terms, q_sums, k_sums, v_sums, head_splits, key_splits, rounds)

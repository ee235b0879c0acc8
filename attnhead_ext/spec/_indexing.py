"""Indexing tensors without making the host wait for a GPU."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

Runs = tuple[tuple[bool, int], ...]  # along a dimension: whether each run is kept, and its length


def select(tensor: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """A copy of these entries along `dim`. It joins slices: torch would copy a list of indices to
    the GPU and wait for that, which also breaks the capture of a graph."""
    runs: list[list[int]] = []  # each counts up by one, or repeats one index
    for index in indices:
        steps = (0, 1) if runs and len(runs[-1]) == 1 else [_step(run) for run in runs[-1:]]
        if runs and index - runs[-1][-1] in steps:
            runs[-1].append(index)
        else:
            runs.append([index])
    before, after = tensor.shape[:dim], tensor.shape[dim + 1 :]
    parts = [
        tensor.narrow(dim, run[0], run[-1] - run[0] + 1).expand(*before, len(run), *after)
        for run in runs
    ]
    return torch.cat(parts or [tensor.narrow(dim, 0, 0)], dim)


def _step(run: list[int]) -> int:
    return run[1] - run[0]


def runs_of(kept: Sequence[int], size: int) -> Runs:
    chosen = set(kept)
    runs = groupby(index in chosen for index in range(size))
    return tuple([(is_kept, len(list(run))) for is_kept, run in runs])


def gather_runs(tensor: Tensor, dim: int, runs: Runs) -> Tensor:
    """Only the runs that are kept."""
    parts = zip(runs, tensor.split([size for _, size in runs], dim), strict=True)
    return torch.cat(
        [part for (is_kept, _), part in parts if is_kept] or [tensor.narrow(dim, 0, 0)], dim
    )


def scatter_runs(tensor: Tensor, dim: int, runs: Runs) -> Tensor:
    """The reverse of `gather_runs`, with zeros for the runs that are not kept."""
    kept = iter(tensor.split([size for is_kept, size in runs if is_kept] or [0], dim))
    before, after, zero = tensor.shape[:dim], tensor.shape[dim:][1:], tensor.new_zeros(())
    return torch.cat(
        [next(kept) if is_kept else zero.expand(*before, size, *after) for is_kept, size in runs],
        dim,
    )

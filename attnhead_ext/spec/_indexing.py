"""Indexing tensors without making the host wait for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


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

"""Cutting heads out of parameters."""

from collections.abc import Sequence

import torch
from torch import nn


def keep_heads(
    module: nn.Module, name: str, dim: int, kept: Sequence[int], d_head: int, parts: int = 1
) -> None:
    """Replaces a parameter whose `dim` is [parts, heads, d_head] by one with the `kept` heads."""
    old = getattr(module, name, None)
    if old is None:
        return
    heads = old.shape[dim] // (parts * d_head)
    index = torch.tensor(kept, dtype=torch.long, device=old.device)
    new = old.detach().unflatten(dim, (parts, heads, d_head)).index_select(dim + 1, index)
    setattr(module, name, nn.Parameter(new.flatten(dim, dim + 2), old.requires_grad))

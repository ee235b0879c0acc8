"""Cutting heads out of parameters."""

from collections.abc import Sequence

import torch
from torch import nn


@torch.inference_mode(False)  # or the model could not train
def keep_heads(
    module: nn.Module, name: str, dim: int, kept: Sequence[int], d_head: int, parts: int = 1
) -> None:
    """Replaces a parameter whose `dim` is [parts, heads, d_head] by one with the `kept` heads."""
    if (old := plain_parameter(module, name)) is None:
        return
    heads = old.shape[dim] // (parts * d_head)
    index = torch.tensor(kept, dtype=torch.long, device=old.device)
    new = old.detach().unflatten(dim, (parts, heads, d_head)).index_select(dim + 1, index)
    setattr(module, name, nn.Parameter(new.flatten(dim, dim + 2), old.requires_grad))


def plain_parameter(module: nn.Module, name: str) -> nn.Parameter | None:
    found = getattr(module, name, None)
    if found is None or type(found) is nn.Parameter:
        return found
    raise NotImplementedError(
        f"{name} of a {type(module).__name__} is a {type(found).__name__}, and must be a plain "
        "Parameter for pruning. First remove any mask of torch.nn.utils.prune, parametrization, "
        "quantization or sharding"
    )

"""Cutting heads out of parameters."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_REPLACED = "attnhead_replaced"  # an attribute of a parameter that is no longer its module's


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
    vars(old)[_REPLACED] = f"{name} of a {type(module).__name__}"
    _watch_optimizers()


def mark_as_in_use(parameters: Iterable[nn.Parameter]) -> None:
    """For those that were replaced, and have been put back."""
    for parameter in parameters:
        vars(parameter).pop(_REPLACED, None)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: Optimizer, *_: object) -> None:
    """The step would leave the pruned layers as they are, without a word."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if hasattr(parameter, _REPLACED):
                raise RuntimeError(
                    f"pruning has replaced the {getattr(parameter, _REPLACED)} since this "
                    "optimizer was made. Make the optimizer again"
                )


def plain_parameter(module: nn.Module, name: str) -> nn.Parameter | None:
    found = getattr(module, name, None)
    if found is None or type(found) is nn.Parameter:
        return found
    raise NotImplementedError(
        f"{name} of a {type(module).__name__} is a {type(found).__name__}, and must be a plain "
        "Parameter for pruning. First remove any mask of torch.nn.utils.prune, parametrization, "
        "quantization or sharding"
    )

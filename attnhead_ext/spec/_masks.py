"""Checking, joining and converting masks."""

import math

import torch
from torch import Tensor

from attnhead_ext.spec._inputs import autocast, with_dimensions
from attnhead_ext.spec._require import FLOAT_DTYPES, Named, require_broadcast, require_same_device
from attnhead_ext.spec._subclasses import causal_limit, value_of


def checked_mask(
    name: str, mask: Tensor | None, per_query: Named, keys: int, follow_autocast: bool = False
) -> Tensor | None:
    """The mask with its own sizes, and as many dimensions as the scores."""
    if mask is None:
        return None
    mask, shape = dense_mask(name, mask, per_query), (*per_query[1].shape[:-1], keys)
    require_broadcast(name, mask, "the scores'", shape)
    if follow_autocast and mask.is_floating_point():
        mask = autocast(mask if mask.requires_grad else without_expansion(mask))
    return with_dimensions(mask, len(shape))


def dense_mask(name: str, mask: Tensor, beside: Named) -> Tensor:
    """A boolean or float tensor on the device of `beside`."""
    if (limit := causal_limit(mask)) is not None:
        return limit.as_mask(beside[1].device)
    mask = value_of(name, mask, is_mask=True)
    require_same_device((name, mask), beside)
    if mask.dtype not in (torch.bool, *FLOAT_DTYPES):
        raise TypeError(f"{name} has dtype {mask.dtype}, and must be boolean or floating-point")
    return mask


def both_masks(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """A mask with the effect of the two."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second


def converted_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite values stay finite."""
    largest, result = torch.finfo(dtype).max, bias.to(dtype)
    if torch.finfo(bias.dtype).max <= largest:
        return result
    return result.where(bias.isinf(), result.clamp(-largest, largest))


def without_expansion(tensor: Tensor) -> Tensor:
    """Undoes `expand`, so that nothing reads or copies more than the tensor stores."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]

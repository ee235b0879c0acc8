"""A mask: checking it, making it readable for the kernels, and the room for its gradient."""

import math

import torch
from torch import Tensor

from attnhead_ext.ops import _arguments
from attnhead_ext.ops._backend import MASK_CELL, Backend, arithmetic_dtype


def checked(
    name: str,
    mask: Tensor | None,
    per_query: _arguments.Named,
    keys: int,
    follow_autocast: bool = False,
) -> Tensor | None:
    """The mask with its own sizes, and as many dimensions as the scores."""
    if mask is None:
        return None
    require_mask(name, mask, per_query)
    shape = (*per_query[1].shape[:-1], keys)
    _arguments.require_broadcast(name, mask, "the scores'", shape)
    if follow_autocast and mask.is_floating_point():
        mask = _arguments.autocast(mask if mask.requires_grad else without_expansion(mask))
    return _arguments.with_dimensions(mask, len(shape))


def require_mask(name: str, mask: Tensor, beside: _arguments.Named) -> None:
    _arguments.require_tensor(name, mask)
    _arguments.require_same_device((name, mask), beside)
    if mask.dtype not in (torch.bool, *_arguments.FLOAT_DTYPES):
        raise TypeError(f"{name} has dtype {mask.dtype}, and must be boolean or floating-point")


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """A mask with the effect of the two."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second


def readable(mask: Tensor, input_dtype: torch.dtype) -> Tensor:
    """The mask in a dtype that the kernels read beside such inputs."""
    mask = without_expansion(mask)
    if mask.dtype in (torch.bool, torch.float32, input_dtype):
        return mask
    return converted(mask, torch.float32)


def converted(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite values stay finite."""
    largest, result = torch.finfo(dtype).max, bias.to(dtype)
    if torch.finfo(bias.dtype).max <= largest:
        return result
    return result.where(bias.isinf(), result.clamp(-largest, largest))


def summary(backend: Backend, mask: Tensor) -> Tensor:
    """See csrc/common/mask_summary.h."""
    cells = [-(-size // cell) for size, cell in zip(mask.shape[-2:], MASK_CELL, strict=True)]
    result = mask.new_empty((*mask.shape[:-2], *cells), dtype=torch.uint8)
    backend.kernels.summarize_mask(backend.handles(mask, result))
    return result


def zeroed_gradient(mask: Tensor, q: Tensor) -> Tensor:
    """Where the kernels add up the gradient. The caller then sums it to the mask's shape.

    Heads that add to one matrix must take turns. So each gets its own, where that is no larger
    than a few times its queries.
    """
    is_small = mask.shape[-2] * mask.shape[-1] <= 4 * q.shape[-2] * q.shape[-1]
    shape = (*q.shape[:-2], *mask.shape[-2:]) if is_small else mask.shape
    return q.new_zeros(shape, dtype=arithmetic_dtype(q.dtype))


def without_expansion(tensor: Tensor) -> Tensor:
    """Undoes `expand`, so that nothing reads or copies more than the tensor stores."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]

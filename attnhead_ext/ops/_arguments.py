"""Checks on users' arguments, and bringing them to the form that the kernels take."""

import math
from numbers import Real

import torch
from torch import Tensor

from attnhead_ext.ops._backend import MAX_LENGTH

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Named = tuple[str, Tensor]


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is sparse or nested, and must be a dense tensor")


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast casts the inputs of a matrix product."""
    device = tensor.device.type
    eligible = device != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_input(name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, and must be float16, bfloat16, float32 or float64"
        )
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} is on {tensor.device}, and must be on the CPU or a CUDA device")
    if tensor.dim() < 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and needs at least 2 dimensions")
    if max(tensor.shape[-3:]) > MAX_LENGTH:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, "
            f"and its last three sizes must be at most {MAX_LENGTH}"
        )


def prepare_inputs(*inputs: Named) -> list[Tensor]:
    """Returns the tensors as [*batch, heads, rows, columns], with one batch shape and one dtype."""
    for name, tensor in inputs:
        check_input(name, tensor)
    tensors = [with_heads(autocast(tensor)) for _, tensor in inputs]
    first_name, first = inputs[0][0], tensors[0]
    batch = first.shape[:-3]
    for (name, _), tensor in zip(inputs[1:], tensors[1:], strict=True):
        _require_same_device((name, tensor), (first_name, first))
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {first_name} has {first.dtype}")
        if tensor.shape[:-3] != batch:
            batch = _broadcast_batch(name, tensor.shape[:-3], batch, first_name)
    return [x if x.shape[:-3] == batch else x.expand(*batch, -1, -1, -1) for x in tensors]


def with_heads(tensor: Tensor) -> Tensor:
    """A 2-D tensor is one head."""
    return tensor.unsqueeze(0) if tensor.dim() == 2 else tensor


def shaped_like_inputs(out: Tensor, *inputs: Tensor) -> Tensor:
    """Undoes `with_heads` if no input had heads."""
    return out.squeeze(0) if all(tensor.dim() == 2 for tensor in inputs) else out


def require_same_size(what: str, name: str, size: int, other_name: str, other_size: int) -> None:
    if size != other_size:
        raise ValueError(f"{name} has {size} {what}, but {other_name} has {other_size}")


def require_grouped_heads(shared: Named, per_query: Named) -> None:
    heads, query_heads = shared[1].shape[-3], per_query[1].shape[-3]
    if heads != query_heads and (heads == 0 or query_heads % heads != 0):
        raise ValueError(
            f"{shared[0]} has {heads} heads, which does not divide {per_query[0]}'s {query_heads}"
        )


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be True or False")


def diagonal_for(causal: bool, queries: int, keys: int) -> int:
    """Query i sees key j when j <= i + diagonal. Causal puts the last query at the last key."""
    require_flag("causal", causal)
    return keys - queries if causal else keys


def resolve_scale(scale: float | None, dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(dim, 1))
    _require_number("scale", scale)
    if not abs(scale) < math.inf:
        raise ValueError(f"scale is {scale}, and must be finite")
    return float(scale)


def require_no_dropout(dropout_p: float) -> None:
    _require_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, and must be between 0 and 1")
    if dropout_p > 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but dropout is not implemented")


def prepare_mask(
    name: str, mask: Tensor | None, per_query: Named, keys: int, follow_autocast: bool = False
) -> Tensor | None:
    """Returns a view of shape [*batch, heads, queries, keys], in a dtype that the kernels read."""
    if mask is None:
        return None
    require_tensor(name, mask)
    _require_same_device((name, mask), per_query)
    if mask.dtype not in (torch.bool, *_FLOAT_DTYPES):
        raise TypeError(f"{name} has dtype {mask.dtype}, and must be boolean or floating-point")
    if mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} requires a gradient, which is not implemented for masks")
    shape = (*per_query[1].shape[:-1], keys)
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {list(mask.shape)}, which does not broadcast to the scores' "
            f"{list(shape)}"
        )
    if follow_autocast and mask.is_floating_point():
        mask = autocast(_without_expansion(mask))
    if mask.dtype not in (torch.bool, torch.float32, per_query[1].dtype):
        mask = _as_float32(mask)
    return mask.expand(shape)


def _without_expansion(tensor: Tensor) -> Tensor:
    """Undoes `expand`, so that a conversion copies no more than the tensor stores."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def _as_float32(mask: Tensor) -> Tensor:
    """Finite values stay finite."""
    mask = _without_expansion(mask)
    largest = torch.finfo(torch.float32).max
    narrowed = mask.float()
    return narrowed.where(mask.isinf(), narrowed.clamp(-largest, largest))


def _require_number(name: str, value: object) -> None:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a number")


def _require_same_device(one: Named, other: Named) -> None:
    if one[1].device != other[1].device:
        raise ValueError(f"{one[0]} is on {one[1].device}, but {other[0]} is on {other[1].device}")


def _broadcast_batch(name: str, own: torch.Size, batch: torch.Size, first_name: str) -> torch.Size:
    pairs = zip(reversed(own), reversed(batch), strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"{name} has batch shape {list(own)}, which does not broadcast with "
            f"{first_name}'s {list(batch)}"
        )
    return torch.Size(torch.broadcast_shapes(own, batch))

"""Checks on users' arguments, and bringing them to the form that the kernels take."""

import math
from numbers import Real

import torch
from torch import Tensor

from attnhead_ext.ops._backend import MAX_HEAD_DIM, MAX_LENGTH

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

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


def require_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, and must be float16, bfloat16, float32 or float64"
        )


def check_input(name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    require_float(name, tensor)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} is on {tensor.device}, and must be on the CPU or a CUDA device")
    if tensor.dim() < 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and needs at least 2 dimensions")
    # A trace would take this as a bound on its dynamic sizes. The kernels check again.
    if not torch.compiler.is_compiling() and max(tensor.shape[-3:]) > MAX_LENGTH:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, "
            f"and its last three sizes must be at most {MAX_LENGTH}"
        )


def prepare_inputs(*inputs: Named) -> list[Tensor]:
    """Returns the tensors as [*batch, heads, rows, columns], with one batch shape and one dtype."""
    tensors = [tensor for _, tensor in inputs]
    if _are_prepared(tensors):
        return tensors
    for name, tensor in inputs:
        check_input(name, tensor)
    tensors = [with_heads(autocast(tensor)) for tensor in tensors]
    first_name, first = inputs[0][0], tensors[0]
    batch = first.shape[:-3]
    for (name, _), tensor in zip(inputs[1:], tensors[1:], strict=True):
        require_same_device((name, tensor), (first_name, first))
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {first_name} has {first.dtype}")
        if tensor.shape[:-3] != batch:
            batch = _broadcast_batch(name, tensor.shape[:-3], batch, first_name)
    return [x if x.shape[:-3] == batch else x.expand(*batch, -1, -1, -1) for x in tensors]


def _are_prepared(tensors: list[Tensor]) -> bool:
    """A quick test for the usual call, which `prepare_inputs` would neither refuse nor change."""
    kinds = []
    for x in tensors:
        if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or x.ndim != 4:
            return False
        batch, heads, rows, columns = x.shape
        if heads > MAX_LENGTH or rows > MAX_LENGTH or columns > MAX_LENGTH:
            return False
        kinds.append((batch, x.dtype, x.device))
    usable = (x.is_cpu or x.is_cuda) and x.dtype in FLOAT_DTYPES
    return usable and kinds[1:] == kinds[:-1] and not torch._C._is_any_autocast_enabled()


def with_heads(tensor: Tensor) -> Tensor:
    """A 2-D tensor is one head."""
    return tensor.unsqueeze(0) if tensor.dim() == 2 else tensor


def with_dimensions(tensor: Tensor, count: int) -> Tensor:
    """Puts sizes of 1 in front."""
    return tensor if tensor.ndim == count else tensor[(None,) * (count - tensor.ndim)]


def shaped_like_inputs(out: Tensor, *inputs: Tensor) -> Tensor:
    """Undoes `with_heads` if no input had heads."""
    for tensor in inputs:
        if tensor.ndim != 2:
            return out
    return out.squeeze(0)


def require_same_size(what: str, name: str, size: int, other_name: str, other_size: int) -> None:
    if size != other_size:
        raise ValueError(f"{name} has {size} {what}, but {other_name} has {other_size}")


def require_broadcast(name: str, tensor: Tensor, whose: str, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, which does not broadcast to {whose} "
            f"{list(shape)}"
        )


def require_grouped_heads(shared: Named, per_query: Named) -> None:
    heads, query_heads = shared[1].shape[-3], per_query[1].shape[-3]
    if heads != query_heads and (heads == 0 or query_heads % heads != 0):
        raise ValueError(
            f"{shared[0]} has {heads} heads, which does not divide {per_query[0]}'s {query_heads}"
        )


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be True or False")


def require_attention_shapes(names: tuple[str, str, str], q: Tensor, k: Tensor, v: Tensor) -> None:
    q_shape, k_shape = q.shape, k.shape
    if (
        q_shape[-3] == k_shape[-3]
        and q_shape[-1] == k_shape[-1] <= MAX_HEAD_DIM
        and k_shape == v.shape
    ):
        return
    q_name, k_name, v_name = names
    require_grouped_heads((k_name, k), (q_name, q))
    require_same_size("dims", k_name, k.shape[-1], q_name, q.shape[-1])
    require_same_size("heads", v_name, v.shape[-3], k_name, k.shape[-3])
    require_same_size("tokens", v_name, v.shape[-2], k_name, k.shape[-2])
    require_head_dim(q_name, q.shape[-1])
    require_head_dim(v_name, v.shape[-1])


def require_head_dim(name: str, dim: int) -> None:
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"{name} has a head dim of {dim}, and the limit is {MAX_HEAD_DIM}")


def resolve_scale(scale: float | None, dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(dim, 1))
    require_number("scale", scale)
    if not abs(scale) < math.inf:
        raise ValueError(f"scale is {scale}, and must be finite")
    return float(scale)


def require_number(name: str, value: object) -> None:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a number")


def require_same_device(one: Named, other: Named) -> None:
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

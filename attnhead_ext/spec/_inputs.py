"""Checking q, k and v, and bringing them to the form that the kernels take."""

import torch
from torch import Tensor

from attnhead_ext.spec._require import (
    MAX_HEAD_DIM,
    MAX_LENGTH,
    Named,
    require_float,
    require_same_device,
    require_same_size,
)
from attnhead_ext.spec._subclasses import value_of


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast casts the inputs of a matrix product."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor


def checked_input(name: str, tensor: Tensor) -> Tensor:
    tensor = value_of(name, tensor)
    require_float(name, tensor)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} is on {tensor.device}, and must be on the CPU or a CUDA device")
    shape = tensor.shape
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {list(shape)}, and needs at least 2 dimensions")
    # A trace would take this as a bound on its dynamic sizes. The kernels check again.
    if not torch.compiler.is_compiling() and max(shape[-3:]) > MAX_LENGTH:
        raise ValueError(
            f"{name} has shape {list(shape)}, and its last three sizes must be at most {MAX_LENGTH}"
        )
    return tensor


def prepare_inputs(*inputs: Named) -> list[Tensor]:
    """Returns the tensors as [*batch, heads, rows, columns], with one batch shape and one dtype."""
    tensors = [with_heads(autocast(checked_input(name, tensor))) for name, tensor in inputs]
    first_name, first = inputs[0][0], tensors[0]
    batch, is_one_batch = first.shape[:-3], True
    for (name, _), tensor in zip(inputs[1:], tensors[1:], strict=True):
        require_same_device((name, tensor), (first_name, first))
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {first_name} has {first.dtype}")
        if tensor.shape[:-3] != batch:
            batch = _broadcast_batch(name, tensor.shape[:-3], batch, first_name)
            is_one_batch = False
    if is_one_batch:
        return tensors
    return [x if x.shape[:-3] == batch else x.expand(*batch, -1, -1, -1) for x in tensors]


def with_heads(tensor: Tensor) -> Tensor:
    """A 2-D tensor is one head."""
    return tensor.unsqueeze(0) if tensor.ndim == 2 else tensor


def with_dimensions(tensor: Tensor, count: int) -> Tensor:
    """Puts sizes of 1 in front."""
    missing = count - tensor.ndim
    return tensor.view(*(1,) * missing, *tensor.shape) if missing else tensor


def shaped_like_inputs(out: Tensor, *inputs: Tensor) -> Tensor:
    """Undoes `with_heads` if no input had heads."""
    for tensor in inputs:
        if tensor.ndim != 2:
            return out
    return out.squeeze(0)


def require_grouped_heads(shared: Named, per_query: Named) -> None:
    heads, query_heads = shared[1].shape[-3], per_query[1].shape[-3]
    if heads != query_heads and (heads == 0 or query_heads % heads != 0):
        raise ValueError(
            f"{shared[0]} has {heads} heads, which does not divide {per_query[0]}'s {query_heads}"
        )


def require_attention_shapes(names: tuple[str, str, str], q: Tensor, k: Tensor, v: Tensor) -> None:
    q_name, k_name, v_name = names
    dim, (*_, kv_heads, keys, key_dim), (*_, v_heads, values, value_dim) = (
        q.shape[-1],
        k.shape,
        v.shape,
    )
    require_grouped_heads((k_name, k), (q_name, q))
    require_same_size("dims", k_name, key_dim, q_name, dim)
    require_same_size("heads", v_name, v_heads, k_name, kv_heads)
    require_same_size("tokens", v_name, values, k_name, keys)
    require_head_dim(q_name, dim)
    require_head_dim(v_name, value_dim)


def require_head_dim(name: str, dim: int) -> None:
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"{name} has a head dim of {dim}, and the limit is {MAX_HEAD_DIM}")


def _broadcast_batch(name: str, own: torch.Size, batch: torch.Size, first_name: str) -> torch.Size:
    pairs = zip(reversed(own), reversed(batch), strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"{name} has batch shape {list(own)}, which does not broadcast with "
            f"{first_name}'s {list(batch)}"
        )
    return torch.Size(torch.broadcast_shapes(own, batch))

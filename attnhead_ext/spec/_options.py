"""Checks on single options. Each returns the option in the form that a Problem holds."""

import math
import operator

import torch
from torch import Tensor

from attnhead_ext.spec._inputs import arithmetic_dtype, with_dimensions
from attnhead_ext.spec._require import (
    MAX_LENGTH,
    require_float,
    require_number,
    require_same_device,
    require_same_size,
    require_shape,
)
from attnhead_ext.spec._subclasses import value_of

Window = tuple[int, int] | Tensor

_SIZE_LIMITS = (1e-30, 1e30)  # the kernels need its inverse as a normal float32
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def checked_scale(scale: float | None, dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(dim or 1)
    require_number("scale", scale)
    if not abs(scale) < math.inf:
        raise ValueError(f"scale is {scale}, and must be finite")
    return float(scale)


def checked_rate(name: str, chance: float) -> float:
    require_number(name, chance)
    if not 0 <= chance <= 1:
        raise ValueError(f"{name} is {chance}, and must be between 0 and 1")
    return float(chance)


def checked_positive(name: str, size: float) -> float:
    require_number(name, size)
    least, most = _SIZE_LIMITS
    if not least <= size <= most:
        raise ValueError(f"{name} is {size}, and must be None, or from {least} to {most}")
    return float(size)


def checked_count(name: str, value: int, least: int) -> int:
    """Larger counts than any distance between tokens all mean the same."""
    if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be an integer")
    if value < least:
        raise ValueError(f"{name} is {value}, and must be at least {least}")
    return min(operator.index(value), 2 * MAX_LENGTH)


def checked_integers(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    """The tensor as int32 or int64."""
    tensor = value_of(name, tensor)
    require_same_device((name, tensor), ("q", q))
    if tensor.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, and must hold integers")
    return tensor if tensor.element_size() >= 4 else tensor.int()


def checked_window(window: Window, q: Tensor) -> tuple[Tensor | None, int, int]:
    """A window for each head, or else the left and the right side of all."""
    if isinstance(window, Tensor):
        windows = checked_integers("window", window, q)
        require_shape("window", windows, "[heads, 2]", (q.shape[-3], 2))
        return with_dimensions(windows, q.ndim - 1), -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r:.40}, and must be (left, right) or a tensor")
    left, right = (checked_count("a side of window", side, least=-1) for side in window)
    return None, left, right


def checked_per_head(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    tensor = value_of(name, tensor)
    require_same_device((name, tensor), ("q", q))
    require_float(name, tensor)
    require_shape(name, tensor, "[heads]", (q.shape[-3],))
    return with_dimensions(tensor.to(arithmetic_dtype(q.dtype)), q.ndim - 2)


def checked_slopes(slopes: Tensor, q: Tensor) -> Tensor:
    slopes = checked_per_head("alibi_slopes", slopes, q)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "alibi_slopes requires a gradient, which it does not get. "
            "Detach it, or pass the learned bias as the mask"
        )
    return slopes


def checked_lengths(lengths: Tensor, q: Tensor) -> Tensor:
    lengths, batch = checked_integers("kv_lengths", lengths, q), q.shape[:-3]
    if lengths.shape == batch:
        return lengths
    if lengths.numel() == 1:
        return lengths.reshape([1] * len(batch))
    sizes = zip(lengths.shape, batch, strict=False)
    if lengths.dim() != len(batch) or any(size not in (1, full) for size, full in sizes):
        require_shape("kv_lengths", lengths, "the batch shape", batch)
    return lengths


def checked_spans(q_offsets: Tensor, kv_offsets: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Each [sequences, 2]: where a packed sequence's queries, and its keys, begin and end."""
    spans = _spans("q_offsets", q_offsets, q), _spans("kv_offsets", kv_offsets, q)
    require_same_size("entries", "kv_offsets", kv_offsets.shape[0], "q_offsets", q_offsets.shape[0])
    return spans


def _spans(name: str, offsets: Tensor, q: Tensor) -> Tensor:
    offsets = checked_integers(name, offsets, q)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {list(offsets.shape)}, and must be [sequences + 1]")
    return offsets.unfold(0, 2, 1) if offsets.shape[0] > 1 else offsets.new_zeros((0, 2))


def read_spans(name: str, spans: Tensor, tokens: int) -> list[slice]:
    """This reads the tensor, for which the host must wait."""
    slices = [slice(*span) for span in spans.tolist()]
    for span in slices:
        if not 0 <= span.start <= span.stop <= tokens:
            raise ValueError(
                f"{name} goes from {span.start} to {span.stop}, and must never fall, "
                f"nor leave 0 to {tokens}"
            )
    return slices

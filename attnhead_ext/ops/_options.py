"""Checks on the options of attention, which turn them into a Problem."""

import operator

import torch
from torch import Tensor

from attnhead_ext import _dropout
from attnhead_ext.ops import _arguments, _masks
from attnhead_ext.ops._backend import MAX_LENGTH, arithmetic_dtype
from attnhead_ext.ops._problem import Problem, read_spans

Window = tuple[int, int] | Tensor

_SOFTCAP_LIMITS = (1e-30, 1e30)  # its inverse must be a normal float32
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    window: Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    kv_lengths: Tensor | None = None,
    spans: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    from_start: bool = False,
    tokens_first: bool = False,
) -> Problem:
    """q, k, v, the mask and the spans have been checked. This draws dropout's seeds."""
    _arguments.require_flag("causal", causal)
    scale = _arguments.resolve_scale(scale, q.shape[-1])
    windows, left, right = (None, -1, -1) if window is None else _window(window, q)
    if type(keep_first) is not int or keep_first != 0:
        keep_first = _count("keep_first", keep_first, least=0)
    softcap = 0.0 if softcap is None else _softcap(softcap)
    if alibi_slopes is not None:
        alibi_slopes = _slopes(alibi_slopes, q)
    if sinks is not None:
        sinks = _per_head("sinks", sinks, q)
    if kv_lengths is not None:
        kv_lengths = _kv_lengths(kv_lengths, q)
    seeds = None
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = rate("dropout_p", dropout_p)
    if dropout_p:
        batch = q.shape[:-3] if spans[0] is None else spans[0].shape[:1]
        seeds = _dropout.draw_seeds((*batch, q.shape[-3]), q.device)
    tensors = (q, k, v, mask, sinks, alibi_slopes, windows, kv_lengths, spans[0], spans[1], seeds)
    geometry = (causal, from_start, left, right, keep_first)
    return Problem(*tensors, scale, softcap, dropout_p, *geometry, tokens_first)


def problem_without_values(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    **unknown: object,
) -> Problem:
    """From users' arguments. Its V has no dims."""
    if unknown:
        raise TypeError(f"{', '.join(unknown)} is no option of the pattern")
    q, k = _arguments.prepare_inputs(("q", q), ("k", k))
    _arguments.require_attention_shapes(("q", "k", "k"), q, k, k)
    mask = _masks.checked("mask", mask, ("q", q), k.shape[-2], follow_autocast=True)
    options = (causal, scale, dropout_p, window, keep_first, softcap, alibi_slopes, sinks)
    return problem(q, k, k[..., :0], mask, *options, kv_lengths=kv_lengths)


def per_query(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    _arguments.require_broadcast(name, tensor, "the queries'", q.shape[:-1])
    return tensor.expand(q.shape[:-1])


def integers(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    """The tensor as int32 or int64."""
    _arguments.require_tensor(name, tensor)
    _arguments.require_same_device((name, tensor), ("q", q))
    if tensor.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, and must hold integers")
    return tensor if tensor.element_size() >= 4 else tensor.int()


def require_valid_values(problem: Problem) -> None:
    """Reads the integer tensors, so this is for the CPU. On a GPU the kernels clamp them."""
    if problem.kv_lengths is not None:
        keys = problem.k.shape[-2]
        for length in problem.kv_lengths.reshape(-1).tolist():
            if not 0 <= length <= keys:
                raise ValueError(f"kv_lengths holds {length}, and must be from 0 to k's {keys}")
    if problem.windows is not None and problem.windows.numel():
        _count("a side of window", int(problem.windows.min()), least=-1)
    if problem.query_spans is not None and problem.key_spans is not None:
        read_spans("q_offsets", problem.query_spans, problem.q.shape[-2])
        read_spans("kv_offsets", problem.key_spans, problem.k.shape[-2])


def _count(name: str, value: int, least: int) -> int:
    """Larger counts than any distance between tokens all mean the same."""
    if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be an integer")
    if value < least:
        raise ValueError(f"{name} is {value}, and must be at least {least}")
    return min(operator.index(value), 2 * MAX_LENGTH)


def _window(window: Window, q: Tensor) -> tuple[Tensor | None, int, int]:
    if isinstance(window, Tensor):
        windows = integers("window", window, q)
        _require_shape("window", window, "[heads, 2]", (q.shape[-3], 2))
        return _arguments.with_dimensions(windows, q.ndim - 1), -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r:.40}, and must be (left, right) or a tensor")
    left, right = (_count("a side of window", side, least=-1) for side in window)
    return None, left, right


def _softcap(softcap: float) -> float:
    _arguments.require_number("softcap", softcap)
    least, most = _SOFTCAP_LIMITS
    if not least <= softcap <= most:
        raise ValueError(f"softcap is {softcap}, and must be None, or from {least} to {most}")
    return float(softcap)


def rate(name: str, chance: float) -> float:
    _arguments.require_number(name, chance)
    if not 0 <= chance <= 1:
        raise ValueError(f"{name} is {chance}, and must be between 0 and 1")
    return float(chance)


def _slopes(slopes: Tensor, q: Tensor) -> Tensor:
    slopes = _per_head("alibi_slopes", slopes, q)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "alibi_slopes requires a gradient, which it does not get. "
            "Detach it, or pass the learned bias as the mask"
        )
    return slopes


def _per_head(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    _arguments.require_tensor(name, tensor)
    _arguments.require_same_device((name, tensor), ("q", q))
    _arguments.require_float(name, tensor)
    _require_shape(name, tensor, "[heads]", (q.shape[-3],))
    return _arguments.with_dimensions(tensor.to(arithmetic_dtype(q.dtype)), q.ndim - 2)


def _kv_lengths(lengths: Tensor, q: Tensor) -> Tensor:
    lengths, batch = integers("kv_lengths", lengths, q), q.shape[:-3]
    if lengths.shape == batch:
        return lengths
    if lengths.numel() == 1:
        return lengths.reshape([1] * len(batch))
    sizes = zip(lengths.shape, batch, strict=False)
    if lengths.dim() != len(batch) or any(size not in (1, full) for size, full in sizes):
        _require_shape("kv_lengths", lengths, "the batch shape", batch)
    return lengths


def _require_shape(name: str, tensor: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, and must have {meaning}, {list(shape)}"
        )

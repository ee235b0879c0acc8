"""The kernel that adds tokens to a cache, as a function of q, K and V that a formula can check."""

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext._accuracy import Function

TOKENS = 21  # new ones, which run on into a second page
_HELD, _ROOM = 5, 2 * spec.PAGE_STEP


def functions(in_int8: bool) -> list[Function]:
    """Ours and the formula."""
    return [_in_int8_pages, _exact_in_int8] if in_int8 else [_turned_and_stored, _turned]


def _angles(like: Tensor) -> tuple[Tensor, Tensor]:
    """The last dims do not turn. Every dtype holds these values exactly."""
    numbers = torch.arange(_ROOM * (like.shape[3] // 3), device=like.device).view(_ROOM, -1)
    return numbers.cos().mul(64).round().to(like) / 64, numbers.sin().mul(64).round().to(like) / 64


def _turned_and_stored(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    k_cache, v_cache = (x.new_zeros(*x.shape[:2], _ROOM, x.shape[3]) for x in (k, v))
    rotated_q = torch.empty_like(q)
    rotation = (*_angles(q), q, rotated_q, False, True)
    autograd.append(spec.Append(k, v, k_cache, v_cache, None, None, None, _HELD, *rotation))
    return rotated_q, k_cache, v_cache


def _turned(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (x[_HELD : _HELD + TOKENS] for x in _angles(q))

    def turned(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([cos.shape[1], 2 * cos.shape[1]], 3)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], 3)

    return turned(q), _placed(turned(k)), _placed(v)


def _placed(tokens: Tensor) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, 0, _HELD, _ROOM - _HELD - TOKENS))


def _with_whole_steps(x: Tensor) -> Tensor:
    """Each token's largest element is 127 steps, so int8 holds them all exactly."""
    return torch.cat([x[..., 1:].mul(32).round().clamp(-127, 127), x[..., :1] * 0 + 127], 3) / 32


def _in_int8_pages(_q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Each KV head has its own pages, in reverse order. Also gives the lengths and the mask."""
    batch, kv_heads, _, dim = k.shape
    count = 2 * batch * kv_heads
    table = torch.arange(count, device=k.device).flip(0).view(batch, kv_heads, 2)
    pages = k.new_zeros(2, count, 1, spec.PAGE_STEP, dim, dtype=torch.int8)
    scales = k.new_zeros(pages.shape[:-1], dtype=torch.float32)
    lengths = table.new_full((batch, kv_heads), _HELD)
    given = spec.Append(
        _with_whole_steps(k),
        _with_whole_steps(v),
        pages[0],
        pages[1],
        table,
        lengths,
        new_lengths=torch.zeros_like(lengths, dtype=torch.int32),
        seen=_HELD,
        k_scales=scales[0],
        v_scales=scales[1],
        positions=torch.zeros_like(scales[0], dtype=torch.int32),
        shown=k.new_zeros(batch, kv_heads, 1, _ROOM, dtype=torch.bool),
        earliest=_HELD + 1,
    )
    autograd.append(given)
    assert given.new_lengths is not None
    assert given.shown is not None
    stored = [spec.read_pages(x, own, table, k.dtype) for x, own in zip(pages, scales, strict=True)]
    return *stored, given.new_lengths.to(k), given.shown.to(k)


def _exact_in_int8(_: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    key = torch.arange(_ROOM, device=k.device).expand(*k.shape[:2], 1, -1)
    lengths, shown = k.new_full(k.shape[:2], _HELD + TOKENS), (key > _HELD) & (key < _HELD + TOKENS)
    return *(_placed(_with_whole_steps(x)) for x in (k, v)), lengths, shown.to(k)

"""From flash-attn's arguments to ours, and from our results to its."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import spec

WindowSize = tuple[int, int] | Tensor


def heads_first(**tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        spec.require_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, and must be [batch, tokens, heads, dim]"
            )
    return [x.transpose(1, 2) for x in tensors.values()]


def options_of(
    scale: float | None, causal: bool, window: WindowSize, softcap: float, keys: Callable[[], float]
) -> dict[str, Any]:
    """Only a positive cap counts. A side of the window that reaches `keys()` is unbounded."""
    softcap = _as_number(softcap)
    spec.require_number("softcap", softcap)
    sides = _sides_of(window, keys)
    return {
        "scale": _as_number(scale),
        "causal": bool(causal),
        "window": None if sides == (-1, -1) else sides,
        "softcap": None if softcap <= 0 else softcap,
    }


def _as_number(given: Any) -> Any:
    is_number = isinstance(given, Tensor) and given.numel() == 1 and not given.requires_grad
    return given.item() if is_number else given


def _sides_of(window: Any, keys: Callable[[], float]) -> tuple[int, int]:
    """A side is unbounded if it is negative, or as long as the keys."""
    sides = window.tolist() if hasattr(window, "tolist") else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window_size is {window!r:.40}, and must be a pair of integers")
    left, right = _as_number(sides[0]), _as_number(sides[1])
    if not (hasattr(left, "__index__") and hasattr(right, "__index__")):
        raise TypeError(f"window_size is {window!r:.40}, and must be a pair of integers")
    if left < 0 and right < 0:
        return -1, -1
    most = keys()
    return (left if 0 <= left < most else -1, right if 0 <= right < most else -1)


def with_slopes(problem: spec.Problem, slopes: Tensor | None, sequences: int) -> spec.Problem:
    """They are [heads], or [sequences, heads]."""
    if slopes is None:
        return problem
    spec.require_tensor("alibi_slopes", slopes)
    spec.require_same_device(("alibi_slopes", slopes), ("q", problem.q))
    heads = problem.q.shape[-3]
    if slopes.shape not in ((heads,), (sequences, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}, and must have [{heads}] or "
            f"[{sequences}, {heads}]"
        )
    # As in flash-attn, they get no gradient.
    return problem._replace(slopes=slopes.detach().to(problem.arithmetic).expand(sequences, heads))


def flash_lse(problem: spec.Problem, lse: Tensor | None) -> Tensor:
    """That of a query which sees no key is +inf."""
    assert lse is not None
    lse = lse + alibi_offsets(problem)
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()


def alibi_offsets(problem: spec.Problem) -> Tensor | int:
    """What flash-attn's logits have more than ours, in each row.

    Under a plain causal limit its bias is `slope * key`, and not `-slope * (position - key)`.
    """
    slopes, count = problem.slopes, problem.q.shape[-2]
    if slopes is None or problem.left >= 0 or not (problem.causal or problem.right == 0):
        return 0
    query, lengths = torch.arange(count, device=slopes.device), problem.kv_lengths
    if problem.key_spans is not None:
        lengths = problem.key_spans.diff()
    keys = problem.keys if lengths is None else lengths.reshape(-1, 1, 1)
    if problem.kv_starts is not None:
        keys = keys - problem.kv_starts.view(-1, 1, 1)
    if problem.query_spans is None:
        return slopes[..., None] * (query + keys - count)
    if len(slopes) == 0:
        return 0
    ends = problem.query_spans[:, 1].long().contiguous()
    own = torch.searchsorted(ends, query, right=True).clamp(max=len(ends) - 1)
    return slopes[own].T * (query + (torch.as_tensor(keys).view(-1) - ends)[own])

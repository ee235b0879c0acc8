"""From flash-attn's arguments to ours, and from our results to its."""

import math
from typing import Any

from torch import Tensor

from attnhead_ext import spec


def heads_first(**tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        spec.require_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, and must be [batch, tokens, heads, dim]"
            )
    return [x.transpose(1, 2) for x in tensors.values()]


def options_of(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float
) -> dict[str, Any]:
    """Any negative side of a window is unbounded, and only a positive cap counts."""
    spec.require_number("softcap", softcap)
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}, and must be a pair of integers")
    sides = max(window[0], -1), max(window[1], -1)
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": None if sides == (-1, -1) else sides,
        "softcap": None if softcap <= 0 else softcap,
    }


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


def flash_lse(lse: Tensor | None) -> Tensor:
    """That of a query which sees no key is +inf."""
    assert lse is not None
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()

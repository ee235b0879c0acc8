"""Fused attention, as users call it."""

from typing import Any, Literal, overload

from torch import Tensor

from attnhead_ext.ops import _arguments, _masks, _options, _small_calls
from attnhead_ext.ops._attention_function import attend


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: _options.Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `softmax(mask(q @ k.mT * scale)) @ v`, in memory linear in tokens.

    The last query sits at the last key. `causal`, `window` and ALiBi measure from there. A query
    that sees no key gives zeros.

    Args:
        q: [..., heads, queries, dim].
        k: [..., kv heads, keys, dim]. The KV heads divide the heads.
        v: [..., kv heads, keys, value dim].
        mask: broadcasts to [..., heads, queries, keys]. A boolean mask means True = attend. A
            float mask is added to the scaled scores, and gets a gradient.
        causal: a query sees no key after its own position.
        scale: defaults to 1 / sqrt(dim).
        dropout_p: the chance that a weight is dropped. It applies in eval mode too.
        window: (left, right), how many keys before and after its position a query sees; -1 is
            unbounded. Or an integer tensor [heads, 2].
        keep_first: this many first keys stay visible outside the window.
        softcap: a score s becomes softcap * tanh(s / softcap), before any bias.
        alibi_slopes: [heads]. Adds -slope * |distance|.
        sinks: [heads]. One more logit in each row's denominator. It gets a gradient.
        kv_lengths: integers, one for each batch entry. Only so many keys exist; the rest of K and V
            may hold anything.
        return_lse: also returns the log of each row's denominator, [..., heads, queries].
    """
    if (
        (mask is alibi_slopes is sinks is kv_lengths is None and window is None and softcap is None)
        and (type(dropout_p) is float and dropout_p == 0)
        and (type(keep_first) is int and keep_first == 0)
        and return_lse is False
        and (out := _small_calls.try_attention(q, k, v, causal, scale)) is not None
    ):
        return out
    queries, keys, values = _arguments.prepare_inputs(("q", q), ("k", k), ("v", v))
    _arguments.require_attention_shapes(("q", "k", "v"), queries, keys, values)
    _arguments.require_flag("return_lse", return_lse)
    mask = _masks.checked("mask", mask, ("q", queries), keys.shape[-2], follow_autocast=True)
    options = (causal, scale, dropout_p, window, keep_first, softcap, alibi_slopes, sinks)
    problem = _options.problem(queries, keys, values, mask, *options, kv_lengths=kv_lengths)
    out, lse = attend(problem, return_lse)
    out = _arguments.shaped_like_inputs(out, q, k, v)
    return out if lse is None else (out, _arguments.shaped_like_inputs(lse, q, k, v))

"""Fused attention, as users call it."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from attnhead_ext import spec
from attnhead_ext.autograd import attend, attend_at_once
from attnhead_ext.functional._inputs import Mask, checked_inputs, is_causal_limit
from attnhead_ext.functional._observer import current_observer, observed


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[spec.Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[spec.Options],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: spec.Window | None = None,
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
            float mask is added to the scaled scores, and gets a gradient. Or a `sparse_mask`.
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
        window is None
        and softcap is None
        and alibi_slopes is sinks is kv_lengths is None
        and return_lse is False
        and type(dropout_p) is float
        and type(keep_first) is int
        and dropout_p == keep_first == 0
        and current_observer() is None
        and (out := attend_at_once(q, k, v, mask, causal, scale)) is not None
    ):
        return out
    if return_lse is not False:
        spec.require_flag("return_lse", return_lse)
    if mask is not None and kv_lengths is None and is_causal_limit(mask, q, k, from_start=False):
        spec.require_flag("causal", causal)
        mask, causal = None, True
    queries, keys, values, mask = checked_inputs(("q", "k", "v", "mask"), q, k, v, mask)
    problem = spec.describe(
        queries,
        keys,
        values,
        mask,
        causal=causal,
        scale=scale,
        dropout_p=dropout_p,
        window=window,
        keep_first=keep_first,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        kv_lengths=kv_lengths,
    )
    out, lse = attend(problem, return_lse)
    out = observed(problem, out)
    if queries is not q:
        out = spec.shaped_like_inputs(out, q, k, v)
    return out if lse is None else (out, spec.shaped_like_inputs(lse, q, k, v))

"""The drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math

from torch import Tensor

from attnhead_ext.ops import _arguments, _masks, _options, _small_calls
from attnhead_ext.ops._attention_function import attend


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name, on our kernels.

    As in torch, and unlike `attention`, `is_causal` lets query i see the keys up to i.
    """
    _arguments.require_flag("is_causal", is_causal)
    _arguments.require_flag("enable_gqa", enable_gqa)
    if attn_mask is None and type(dropout_p) is float and dropout_p == 0:
        out = _small_calls.try_attention(query, key, value, is_causal, scale, True, enable_gqa)
        if out is not None:
            return out
    q, k, v = _arguments.prepare_inputs(("query", query), ("key", key), ("value", value))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    _arguments.require_attention_shapes(("query", "key", "value"), q, k, v)
    mask = _masks.checked("attn_mask", attn_mask, ("query", q), k.shape[-2], follow_autocast=True)
    problem = _options.problem(q, k, v, mask, is_causal, scale, dropout_p, from_start=True)
    out, _ = attend(problem, needs_lse=False)
    return _arguments.shaped_like_inputs(out, query, key, value)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Torch broadcasts heads like a batch, and lets K and V differ in theirs."""
    if not grouped and q.shape[-3] == 1:
        q = _repeat_heads(q, v.shape[-3] if k.shape[-3] == 1 else k.shape[-3])
    for name, shared in (("key", k), ("value", v)):
        if grouped:
            _arguments.require_grouped_heads((name, shared), ("query", q))
        elif shared.shape[-3] not in (1, q.shape[-3]):
            raise ValueError(
                f"{name} has {shared.shape[-3]} heads, but query has {q.shape[-3]}; "
                "grouped heads need enable_gqa=True"
            )
    if k.shape[-3] == v.shape[-3]:
        return q, k, v
    heads = math.lcm(k.shape[-3], v.shape[-3])
    return q, _repeat_heads(k, heads), _repeat_heads(v, heads)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    *batch, own, tokens, dim = tensor.shape
    if own == heads:
        return tensor
    return tensor.unsqueeze(-3).expand(*batch, own, heads // own, tokens, dim).flatten(-4, -3)

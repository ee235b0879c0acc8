"""Attention over sequences of different lengths, laid end to end."""

from typing import Any

from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd import attend
from attnhead_ext.functional._observer import observed


def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: spec.Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each sequence. Returns [tokens, heads, value dim].

    Args:
        q: [tokens, heads, dim].
        k: [kv tokens, kv heads, dim].
        v: [kv tokens, kv heads, value dim].
        q_offsets: integers, [sequences + 1]. Sequence s has the queries from q_offsets[s] up to
            q_offsets[s + 1]. Tokens in no sequence get zeros.
        kv_offsets: the same for keys and values.
        return_lse: also returns the lse, [tokens, heads].
    """
    spec.require_flag("return_lse", return_lse)
    problem = describe_packed(
        q,
        k,
        v,
        q_offsets,
        kv_offsets,
        causal=causal,
        scale=scale,
        dropout_p=dropout_p,
        window=window,
        keep_first=keep_first,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    out, lse = attend(problem, return_lse)
    out = observed(problem, out).transpose(0, 1)
    return out if lse is None else (out, lse.transpose(0, 1))


def describe_packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, **options: Any
) -> spec.Problem:
    named = (("q", q), ("k", k), ("v", v))
    for name, tensor in named:
        spec.require_tensor(name, tensor)
        if tensor.dim() != 3:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, and must be [tokens, heads, dim]"
            )
    q, k, v = (tensor.transpose(0, 1) for tensor in spec.prepare_inputs(*named))
    spec.require_attention_shapes(("q", "k", "v"), q, k, v)
    spans = spec.checked_spans(q_offsets, kv_offsets, q)
    return spec.describe(q, k, v, None, spans=spans, tokens_first=True, **options)

"""An attention head in plain PyTorch: the definition that every kernel is tested against.

Tensors are [..., heads, tokens, dim]. These functions check nothing and build the whole
[queries, keys] matrix.
"""

import math

import torch
from torch import Tensor

__all__ = ["aggregate_values", "attention", "head", "masked_softmax", "qk_scores"]


def qk_scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """How well each query matches each key: [..., heads, queries, keys]."""
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    return q @ _one_per_head(k, like=q).mT * scale


def masked_softmax(scores: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """The pattern: each query's weights over the keys that it sees."""
    dtype = scores.dtype
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:  # the last query sits at the last key
        queries, keys = scores.shape[-2:]
        everything = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(everything.triu(keys - queries + 1), -math.inf)
    # A query that sees no key gets zeros, where softmax would give NaN.
    blind = (scores == -math.inf).all(dim=-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0).to(dtype)


def aggregate_values(pattern: Tensor, v: Tensor) -> Tensor:
    """Each query's weighted mean of the values: [..., heads, queries, value dim]."""
    return pattern @ _one_per_head(v, like=pattern)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(mask(Q K^T * scale)) V"""
    return aggregate_values(masked_softmax(qk_scores(q, k, scale), mask, causal=causal), v)


def head(
    x: Tensor,
    W_Q: Tensor,
    W_K: Tensor,
    W_V: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    b_Q: Tensor | float = 0.0,
    b_K: Tensor | float = 0.0,
    b_V: Tensor | float = 0.0,
) -> Tensor:
    """One head. x is [..., tokens, d_model], and each weight is [d_model, d_head]."""
    return attention(x @ W_Q + b_Q, x @ W_K + b_K, x @ W_V + b_V, mask, causal=causal)


def _one_per_head(shared: Tensor, like: Tensor) -> Tensor:
    """Repeats each key or value head for the group of query heads that share it."""
    if min(shared.dim(), like.dim()) < 3 or shared.shape[-3] == like.shape[-3]:
        return shared
    return shared.repeat_interleave(like.shape[-3] // shared.shape[-3], dim=-3)

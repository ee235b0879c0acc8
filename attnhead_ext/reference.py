"""An attention head in plain PyTorch: the definition that every kernel is tested against.

Tensors are [..., heads, tokens, dim]. These functions check nothing and build the whole
[queries, keys] matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import _dropout

__all__ = ["aggregate_values", "attention", "head", "masked_softmax", "qk_scores"]


def qk_scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """How well each query matches each key: [..., heads, queries, keys]."""
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    return q @ _one_per_head(k, like=q).mT * scale


def masked_softmax(scores: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """The pattern: each query's weights over the keys that it sees."""
    logits = _masked(scores, mask)
    if causal:
        logits = _masked(logits, _distances(scores) <= 0)
    return _softmax(logits).to(scores.dtype)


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
    dropout_p: float = 0.0,
    window: tuple[int, int] | Tensor | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(mask(Q K^T * scale)) V, and each option of `attnhead_ext.attention` in its turn."""
    key = torch.arange(k.shape[-2], device=k.device)
    unused: Tensor | int = 0
    if kv_lengths is not None:
        lengths = _per_matrix(kv_lengths[..., None])
        unused = len(key) - lengths
        k, v = (x.where(key[:, None] < lengths, 0) for x in (k, v))

    scores = logits = qk_scores(q, k, scale)
    wide = torch.promote_types(scores.dtype, torch.float32)
    distance = _distances(scores) + unused
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    if alibi_slopes is not None:
        logits = logits - _per_matrix(alibi_slopes).to(wide) * distance.abs()
    logits = _masked(logits, mask)
    if causal:
        logits = _masked(logits, distance <= 0)
    if window is not None:
        sides = torch.as_tensor(window, dtype=torch.float64, device=k.device).unbind(-1)
        left, right = map(_per_matrix, sides)
        inside = ((left < 0) | (-distance <= left)) & ((right < 0) | (distance <= right))
        logits = _masked(logits, inside | (key < keep_first))
    if kv_lengths is not None:
        logits = _masked(logits, key < lengths)
    if sinks is not None:  # one more key, which has no value
        sink = _per_matrix(sinks).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sink], dim=-1)

    pattern = _softmax(logits)[..., : len(key)].to(scores.dtype)
    if dropout_p > 0:
        seeds = _dropout.draw_seeds(pattern.shape[:-2], pattern.device)
        pattern = pattern * _dropout.kept(seeds, dropout_p, *pattern.shape[-2:])
        pattern = pattern * _dropout.factor(dropout_p)
    out = aggregate_values(pattern, v)
    return (out, _logsumexp(logits.to(wide))) if return_lse else out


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
    out: Tensor = attention(x @ W_Q + b_Q, x @ W_K + b_K, x @ W_V + b_V, mask, causal=causal)
    return out


def _distances(scores: Tensor) -> Tensor:
    """How far each key lies after each query, when the last query sits at the last key."""
    queries, keys = scores.shape[-2:]
    positions = torch.arange(keys - queries, keys, device=scores.device)
    return torch.arange(keys, device=scores.device) - positions[:, None]


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    if hasattr(mask, "variant"):  # torch's causal_upper_left or causal_lower_right holds no values
        queries, keys = scores.shape[-2:]
        shift = keys - queries if mask.variant.name == "UPPER_LEFT" else 0
        mask = _distances(scores) + shift <= 0
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _softmax(logits: Tensor) -> Tensor:
    """A query that sees no key gets zeros, where torch would give NaN."""
    blind = (logits == -math.inf).all(dim=-1, keepdim=True)
    return logits.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)


def _logsumexp(logits: Tensor) -> Tensor:
    """A query that sees no key gets a zero gradient, where torch would give NaN."""
    blind = (logits == -math.inf).all(dim=-1)
    return logits.masked_fill(blind[..., None], 0).logsumexp(dim=-1).masked_fill(blind, -math.inf)


def _per_matrix(numbers: Tensor) -> Tensor:
    """[..., heads] becomes [..., heads, 1, 1], and a single number [1, 1]."""
    return numbers.reshape(1, 1) if numbers.numel() == 1 else numbers[..., None, None]


def _one_per_head(shared: Tensor, like: Tensor) -> Tensor:
    """Repeats each key or value head for the group of query heads that share it."""
    if min(shared.dim(), like.dim()) < 3 or shared.shape[-3] == like.shape[-3]:
        return shared
    return shared.repeat_interleave(like.shape[-3] // shared.shape[-3], dim=-3)

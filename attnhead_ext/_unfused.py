"""Attention in three steps, on our stages and on torch's operators, for checks and timings."""

import math

import torch
from torch import Tensor

from attnhead_ext.ops._stages import aggregate_values, masked_softmax, qk_scores


def staged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    return aggregate_values(masked_softmax(qk_scores(q, k, scale), mask, causal=causal), v)


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """As people write it by hand. The reference does more, so timing it would flatter us."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return scores.softmax(dim=-1) @ v

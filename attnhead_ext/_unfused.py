"""Attention in three steps, on our stages and on torch's operators, for checks and timings."""

import math

import torch
from torch import Tensor

from attnhead_ext.functional import aggregate_values, masked_softmax, qk_scores
from attnhead_ext.spec import HeadStats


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


def statistics_of(pattern: Tensor, lse: Tensor, targets: Tensor) -> HeadStats:
    largest, key = torch.nn.functional.pad(pattern, (1, 0)).max(-1)
    entropy, max_logit = torch.special.entr(pattern).sum(-1), largest.log() + lse
    return HeadStats(entropy, max_logit, key - 1, pattern.sum(-2), weight_on(pattern, targets))


def weight_on(pattern: Tensor, keys: Tensor) -> Tensor:
    """Zero for what is no key."""
    index = (keys.long() + 1).clamp(0, pattern.shape[-1] + 1).expand(pattern.shape[:-1])
    return torch.nn.functional.pad(pattern, (1, 1)).gather(-1, index[..., None])[..., 0]


def blockwise_statistics(q: Tensor, k: Tensor, targets: Tensor, causal: bool) -> HeadStats:
    """Self-attention's, as one would write them in PyTorch: over blocks of 64 queries."""
    per_block, key_mass = [], q.new_zeros(k.shape[:-1], dtype=torch.float32)
    token = torch.arange(q.shape[-2], device=q.device)
    for first in range(0, len(token), 64):
        rows, keys = slice(first, first + 64), slice(first + 64 if causal else None)
        logits = (q[..., rows, :] * q.shape[-1] ** -0.5 @ k[..., keys, :].mT).float()
        if causal:
            logits[..., first:].masked_fill_(token[rows] > token[rows, None], -1e30)
        logs = logits.log_softmax(-1)
        pattern = logs.exp()
        key_mass[..., keys] += pattern.sum(-2)
        on_target = pattern.gather(-1, targets[rows, None].expand(*pattern.shape[:-1], 1))[..., 0]
        per_block.append((-torch.linalg.vecdot(pattern, logs), *logits.max(-1), on_target))
    entropy, max_logit, argmax, target_mass = (
        torch.cat(x, -1) for x in zip(*per_block, strict=True)
    )
    return HeadStats(entropy, max_logit, argmax, key_mass, target_mass)

"""The baseline for timings: attention as people write it by hand.

The reference does extra work for rows that see no key, so timing against it would flatter us.
"""

import math

import torch
from torch import Tensor


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return scores.softmax(dim=-1) @ v

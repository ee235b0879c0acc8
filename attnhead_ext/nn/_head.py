"""One attention head as a module."""

import math

import torch
from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.functional import attention, masked_softmax, qk_scores
from attnhead_ext.spec import MAX_HEAD_DIM


class AttentionHead(nn.Module):
    """One self-attention head: `softmax(mask(Q K^T / sqrt(d_head))) V`, with Q = x W_Q + b_Q.

    W_Q, W_K and W_V are [d_model, d_head]. With `bias`, b_Q, b_K and b_V are [d_head]; without,
    they are None.
    """

    def __init__(self, d_model: int, d_head: int, causal: bool = False, bias: bool = False) -> None:
        super().__init__()
        spec.require_sizes(d_model=d_model, d_head=d_head)
        if d_head > MAX_HEAD_DIM:
            raise ValueError(f"d_head is {d_head}, and the limit is {MAX_HEAD_DIM}")
        spec.require_flag("causal", causal)
        self.d_model, self.d_head, self.causal = d_model, d_head, causal
        self.W_Q, self.W_K, self.W_V = (nn.Parameter(torch.empty(d_model, d_head)) for _ in "QKV")
        self.b_Q, self.b_K, self.b_V = (
            nn.Parameter(torch.empty(d_head)) if bias else None for _ in "QKV"
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weights of variance 1 / d_model, so that Q, K and V start with the variance of x."""
        for weight in (self.W_Q, self.W_K, self.W_V):
            nn.init.normal_(weight, std=1 / math.sqrt(self.d_model))
        for bias in (self.b_Q, self.b_K, self.b_V):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x [..., tokens, d_model] -> [..., tokens, d_head]. mask: [..., tokens, tokens]."""
        q, k = self._queries_and_keys(x)
        v = _project(x, self.W_V, self.b_V)
        # With one set of K and V for each, the sequences of a batch can stand in for heads.
        return attention(q, k, v, mask, causal=self.causal)

    def pattern(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The weight that each token gives each token: [..., tokens, tokens]."""
        return masked_softmax(qk_scores(*self._queries_and_keys(x)), mask, causal=self.causal)

    def extra_repr(self) -> str:
        return f"{self.d_model}, {self.d_head}, causal={self.causal}, bias={self.b_Q is not None}"

    def _queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spec.prepare_inputs(("the head", self.W_Q), ("x", x))
        spec.require_same_size("features", "x", x.shape[-1], "d_model", self.d_model)
        return _project(x, self.W_Q, self.b_Q), _project(x, self.W_K, self.b_K)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, weight.mT, bias)

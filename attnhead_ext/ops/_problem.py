"""One checked attention call, and the tensors that it produces."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext.ops._backend import arithmetic_dtype

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v


class Problem(NamedTuple):
    q: Tensor  # [*batch, heads, queries, dim]
    k: Tensor  # [*batch, kv heads, keys, dim]
    v: Tensor  # [*batch, kv heads, keys, value dim]
    mask: Tensor | None  # [*batch, heads, queries, keys]
    scale: float
    diagonal: int  # query i sees key j when j <= i + diagonal

    @property
    def arithmetic(self) -> torch.dtype:
        return arithmetic_dtype(self.q.dtype)

    def has_no_queries(self) -> bool:
        return 0 in self.q.shape[:-1]

    def new_out(self) -> Tensor:
        return self.q.new_empty((*self.q.shape[:-1], self.v.shape[-1]))

    def new_row_state(self) -> Tensor:
        """Each row's softmax shift and sum, which a fused forward leaves for its backward."""
        return self.q.new_empty((*self.q.shape[:-1], 2), dtype=self.arithmetic)

    def new_gradients(self, dtype: torch.dtype | None = None) -> Gradients:
        grad_q, grad_k, grad_v = (x.new_empty(x.shape, dtype=dtype) for x in self[:3])
        return grad_q, grad_k, grad_v

    def zeroed_sums(self) -> Gradients:
        """For gradients that are added up piece by piece, and then `rounded`."""
        grad_q, grad_k, grad_v = self.new_gradients(self.arithmetic)
        return grad_q.zero_(), grad_k.zero_(), grad_v.zero_()

    def rounded(self, sums: Gradients) -> Gradients:
        grad_q, grad_k, grad_v = (x.to(self.q.dtype) for x in sums)
        return grad_q, grad_k, grad_v

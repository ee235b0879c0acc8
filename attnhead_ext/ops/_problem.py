"""One checked attention call, and the tensors that it produces."""

import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.ops import _masks
from attnhead_ext.ops._backend import Backend, arithmetic_dtype

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v

TENSOR_FIELDS: Final = 11
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? slopes, Tensor? windows, "
    "Tensor? kv_lengths, Tensor? query_spans, Tensor? key_spans, Tensor? seeds, float scale, "
    "float softcap, float dropout_p, bool causal, bool from_start, int left, int right, "
    "int keep_first"
)


class Problem(NamedTuple):
    """The fields of `Problem` in csrc/common/params.h, but for the mask's summary.

    A packed call has no batch dimensions in q, k and v. Its spans and seeds have one.
    """

    q: Tensor  # [*batch, heads, queries, dim]
    k: Tensor  # [*batch, kv heads, keys, dim]
    v: Tensor  # [*batch, kv heads, keys, value dim]
    mask: Tensor | None  # broadcasts to [*batch, heads, queries, keys]
    sinks: Tensor | None  # [heads]
    slopes: Tensor | None  # [heads]
    windows: Tensor | None  # [heads, 2]
    kv_lengths: Tensor | None  # broadcasts to [*batch]
    query_spans: Tensor | None  # [sequences, 2]
    key_spans: Tensor | None  # [sequences, 2]
    seeds: Tensor | None  # [*batch, heads]
    scale: float
    softcap: float
    dropout_p: float
    causal: bool
    from_start: bool
    left: int
    right: int
    keep_first: int

    @property
    def arithmetic(self) -> torch.dtype:
        return arithmetic_dtype(self.q.dtype)

    def has_no_queries(self) -> bool:
        return 0 in self._per_query()

    def exported(self, backend: Backend) -> tuple[Any, ...]:
        """What the kernels take. With a mask, this runs the kernel that summarizes it."""
        mask, summary = self.mask, None
        if mask is not None:
            mask = _masks.readable(mask, self.q.dtype)
            summary = _masks.summary(backend, mask)
        tensors = backend.capsules(self.q, self.k, self.v, mask, *self[4:TENSOR_FIELDS], summary)
        return tensors + self[TENSOR_FIELDS:]

    def new_out(self) -> Tensor:
        return self._new([*self._per_query(), self.v.shape[-1]])

    def new_lse(self) -> Tensor:
        return self._new(self._per_query(), self.arithmetic, unowned=-math.inf)

    def new_row_state(self) -> Tensor:
        """What forward leaves for backward: each row's softmax shift and sum, and maybe its output.

        That output is neither rounded nor scaled for dropout. A sink's gradient is a sum over all
        rows, in which 16-bit rounding would add up. And for a row with one key, only the unscaled
        output gives the scores a gradient of exactly zero.
        """
        keeps_out = self.dropout_p > 0 or (self.sinks is not None and self.q.element_size() == 2)
        columns = 2 + self.v.shape[-1] if keeps_out else 2
        return self._new([*self._per_query(), columns], self.arithmetic)

    def new_gradients(self, dtype: torch.dtype | None = None) -> Gradients:
        grad_q, grad_k, grad_v = (self._new(x.shape, dtype) for x in self[:3])
        if self.kv_lengths is not None:
            grad_k.zero_(), grad_v.zero_()
        return grad_q, grad_k, grad_v

    def zeroed_sums(self) -> Gradients:
        """For gradients that are added up piece by piece, and then `rounded`."""
        grad_q, grad_k, grad_v = self.new_gradients(self.arithmetic)
        return grad_q.zero_(), grad_k.zero_(), grad_v.zero_()

    def rounded(self, sums: Gradients) -> Gradients:
        if sums[0].dtype == self.q.dtype:
            return sums
        grad_q, grad_k, grad_v = (x.to(self.q.dtype) for x in sums)
        return grad_q, grad_k, grad_v

    def _per_query(self) -> list[int]:
        *shape, _ = self.q.shape  # slicing a torch.Size takes longer
        return shape

    def _new(
        self, shape: Sequence[int], dtype: torch.dtype | None = None, unowned: float = 0.0
    ) -> Tensor:
        """Packed tensors have tokens before heads. Tokens in no sequence keep `unowned`."""
        if self.query_spans is None:
            return self.q.new_empty(shape, dtype=dtype)
        heads, tokens, *columns = shape
        return self.q.new_full((tokens, heads, *columns), unowned, dtype=dtype).transpose(0, 1)


class Results(NamedTuple):
    """What forward writes. Only backward needs `row_state`."""

    out: Tensor
    lse: Tensor | None
    row_state: Tensor | None


class Backward(NamedTuple):
    """What a backward pass has beside its Problem. It adds to the last, if that is there."""

    results: Results
    grad_out: Tensor
    grad_lse: Tensor | None
    grad_mask: Tensor | None  # zeroed; see _masks.zeroed_gradient

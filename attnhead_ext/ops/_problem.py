"""One checked attention call, and the tensors that it produces."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.ops import _masks
from attnhead_ext.ops._backend import Backend, arithmetic_dtype

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v

TENSOR_FIELDS: Final = 11
_NO_OPTION_TENSORS = (None,) * (TENSOR_FIELDS - 3 + 1)  # and no summary of a mask
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? slopes, Tensor? windows, "
    "Tensor? kv_lengths, Tensor? query_spans, Tensor? key_spans, Tensor? seeds, float scale, "
    "float softcap, float dropout_p, bool causal, bool from_start, int left, int right, "
    "int keep_first, bool tokens_first"
)


class Problem(NamedTuple):
    """The fields of `Problem` in csrc/common/params.h, but for the mask's summary.

    The options have every batch dimension, but may have a size of 1 in it. A packed call has no
    batch dimensions, but for one in its spans and seeds.
    """

    q: Tensor  # [*batch, heads, queries, dim]
    k: Tensor  # [*batch, kv heads, keys, dim]
    v: Tensor  # [*batch, kv heads, keys, value dim]
    mask: Tensor | None  # broadcasts to [*batch, heads, queries, keys]
    sinks: Tensor | None  # [*batch, heads]
    slopes: Tensor | None  # [*batch, heads]
    windows: Tensor | None  # [*batch, heads, 2]
    kv_lengths: Tensor | None  # [*batch]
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
    tokens_first: bool  # lays out the output and the gradients as [*batch, tokens, heads, dim]

    @property
    def arithmetic(self) -> torch.dtype:
        return arithmetic_dtype(self.q.dtype)

    def has_no_queries(self) -> bool:
        return self.q.numel() == 0 and 0 in self._per_query()

    def heads_dims(self) -> list[int | None]:
        """The dimension in which each tensor field has its heads."""
        usual = self.q.ndim - 3
        return [*[usual] * 7, None, None, None, usual if self.query_spans is None else 1]

    def sequences(self) -> Iterator[tuple["Problem", slice, slice]]:
        """Problems that are not packed, each with the rows of q and of k that it has.

        For a packed call, the host must wait for the offsets.
        """
        if self.query_spans is None or self.key_spans is None:
            yield self, slice(0, None), slice(0, None)
            return
        query_spans = read_spans("q_offsets", self.query_spans, self.q.shape[-2])
        key_spans = read_spans("kv_offsets", self.key_spans, self.k.shape[-2])
        unpacked = self._replace(query_spans=None, key_spans=None)
        for index, (rows, keys) in enumerate(zip(query_spans, key_spans, strict=True)):
            q, k, v = self.q[:, rows], self.k[:, keys], self.v[:, keys]
            seeds = None if self.seeds is None else self.seeds[index]
            yield unpacked._replace(q=q, k=k, v=v, seeds=seeds), rows, keys

    def exported(self, backend: Backend) -> tuple[Any, ...]:
        """What the kernels take. With a mask, this runs the kernel that summarizes it."""
        mask, summary = self.mask, None
        if mask is not None:
            mask = _masks.readable(mask, self.q.dtype)
            summary = _masks.summary(backend, mask)
        tensors = backend.handles(self.q, self.k, self.v, mask, *self[4:TENSOR_FIELDS], summary)
        return tensors + self[TENSOR_FIELDS:]

    def new_out(self) -> Tensor:
        q, value_dim = self.q, self.v.shape[-1]
        if q.shape[-1] == value_dim and not self.tokens_first and q.is_contiguous():
            return torch.empty_like(q)  # the quickest way to allocate
        return self._new([*self._per_query(), value_dim])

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
        """In a packed call, tokens in no sequence keep `unowned`."""
        if not self.tokens_first:
            return self.q.new_empty(*shape, dtype=dtype)
        dim, sizes = self.q.ndim - 3, list(shape)
        sizes[dim], sizes[dim + 1] = sizes[dim + 1], sizes[dim]
        new = self.q.new_empty(sizes, dtype=dtype)
        if self.query_spans is not None:
            new.fill_(unowned)
        return new.transpose(dim, dim + 1).detach()  # a Function's output must not be a view


def plain_export(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, from_start: bool
) -> tuple[Any, ...]:
    """`Problem.exported` for a call with no other option, without the cost of making one."""
    return (q, k, v, *_NO_OPTION_TENSORS, scale, 0.0, 0.0, causal, from_start, -1, -1, 0, False)


def read_spans(name: str, spans: Tensor, tokens: int) -> list[slice]:
    slices = [slice(*span) for span in spans.tolist()]
    for span in slices:
        if not 0 <= span.start <= span.stop <= tokens:
            raise ValueError(
                f"{name} goes from {span.start} to {span.stop}, and must never fall, "
                f"nor leave 0 to {tokens}"
            )
    return slices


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

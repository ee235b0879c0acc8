"""The description of one attention call, and how users' options become it."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhead_ext import _dropout
from attnhead_ext.spec import _options
from attnhead_ext.spec._inputs import arithmetic_dtype
from attnhead_ext.spec._options import Window
from attnhead_ext.spec._require import require_flag
from attnhead_ext.spec._sparse import SparseMask, shown_at, tensors_of


class SequenceOptions(TypedDict, total=False):
    """The options that `attention` and `attention_packed` share. See docs/options.md."""

    causal: bool
    scale: float | None
    dropout_p: float
    window: Window | None
    keep_first: int
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


class Options(SequenceOptions, total=False):
    kv_lengths: Tensor | None


class Pages(NamedTuple):
    """The fields of a Problem that say where K and V lie."""

    k: Tensor
    v: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    k_scales: Tensor | None
    v_scales: Tensor | None


class Problem(NamedTuple):
    """The operators' schemas are made from these fields, and the bindings read them by name.

    A new field goes last, with a default that means "off", so that exported programs still load.

    The options have every batch dimension, but may have a size of 1 in it. A packed call has no
    batch dimensions, but for one in its spans and seeds, and maybe in its slopes. Over pages it
    has no `key_spans`, and its table and lengths have that dimension too.
    """

    q: Tensor  # [*batch, heads, queries, dim]
    k: Tensor  # [*batch, kv heads, keys, dim]
    v: Tensor  # [*batch, kv heads, keys, value dim]
    # Broadcasts to [*batch, heads, queries, keys]. Over pages it may end after the longest length.
    mask: Tensor | None
    sinks: Tensor | None  # [*batch, heads]
    slopes: Tensor | None  # [*batch, heads]
    windows: Tensor | None  # [*batch, heads, 2]; takes the place of `left` and `right`
    kv_lengths: Tensor | None  # [*batch]
    query_spans: Tensor | None  # [sequences, 2]
    key_spans: Tensor | None  # [sequences, 2]
    seeds: Tensor | None  # [*batch, heads]; present for dropout
    scale: float
    softcap: float  # 0 for none
    dropout_p: float
    causal: bool
    from_start: bool  # query i sits at key i, and not the last query at the last key
    left: int  # of the window; -1 is unbounded
    right: int
    keep_first: int
    tokens_first: bool  # lays out the output and the gradients as [*batch, tokens, heads, dim]
    # With a table, k and v are [pages, kv heads, page size, dim], and kv_lengths is [batch, kv
    # heads]. Any of them has 1 for the KV heads where it is the same for all.
    page_table: Tensor | None = None  # [batch, kv heads, most pages]
    k_scales: Tensor | None = None  # for int8 pages: [pages, kv heads, page size]
    v_scales: Tensor | None = None
    # For inference with groups of different sizes: bit h is set where head h + 1 has the next KV
    # head. 0 for even groups.
    group_ends: int = 0
    # A sparse mask, in the place of `mask`. See _sparse.py.
    mask_cells: Tensor | None = None  # [*batch, heads, query cells, key cells]
    mask_bits: Tensor | None = None  # [*batch, 1, rows, a cell's queries], the same for all
    deterministic: bool = False  # as if torch's deterministic algorithms were on
    # For inference with no mask, and at most one page each: [*batch] rows of K and V that come
    # before the first key. They are never read, and `kv_lengths` counts them.
    kv_starts: Tensor | None = None

    @property
    def keys(self) -> int:
        """The most that a head can have."""
        rows = self.k.shape[-2]
        return rows if self.page_table is None else rows * self.page_table.shape[-1]

    @property
    def kv_heads(self) -> int:
        heads = self.k.shape[-3]
        return heads if self.page_table is None else max(heads, self.page_table.shape[-2])

    @property
    def arithmetic(self) -> torch.dtype:
        return arithmetic_dtype(self.q.dtype)

    @property
    def needs_fixed_order(self) -> bool:
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def dense_mask(self, rows: Tensor | None = None) -> Tensor | None:
        """For these queries, or all. A sparse mask is written out."""
        if (mask := self.mask) is not None:
            return mask if rows is None or mask.shape[-2] == 1 else mask.index_select(-2, rows)
        if self.mask_cells is None or self.mask_bits is None:
            return None
        query, key = (torch.arange(x.shape[-2], device=x.device) for x in (self.q, self.k))
        query = query if rows is None else rows
        return shown_at(self.mask_cells, self.mask_bits, query[:, None], key)

    def with_starts_as_mask(self) -> "Problem":
        """A copy for code that numbers the keys by their rows. The call has no pages."""
        if self.kv_starts is None:
            return self
        shown = (
            torch.arange(self.keys, device=self.q.device) >= self.kv_starts[..., None, None, None]
        )
        k, v = (x.where(shown.mT, 0) for x in (self.k, self.v))
        return self._replace(k=k, v=v, mask=shown, kv_starts=None)

    def has_no_queries(self) -> bool:
        return self.q.numel() == 0 and 0 in self.q.shape[:-1]

    def tensors(self) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # which cannot trace an itemgetter
            return tuple([getattr(self, name) for name in _TENSOR_FIELDS])
        return _get_tensors(self)  # type: ignore[no-any-return]

    def differentiable(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """Those of DIFFERENTIABLE_FIELDS."""
        return self.q, self.k, self.v, self.mask, self.sinks

    def with_tensors(self, tensors: Sequence[Tensor | None]) -> "Problem":
        return self._replace(**dict(zip(_TENSOR_FIELDS, tensors, strict=True)))  # type: ignore[arg-type]

    def numbers(self) -> tuple[float, ...]:
        return _get_numbers(self)  # type: ignore[no-any-return]

    @staticmethod
    def joined(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> "Problem":
        return Problem._make(_in_field_order((*tensors, *numbers)))

    def heads_dims(self) -> list[int | None]:
        """The dimension in which each of `tensors()` has its heads."""
        others: dict[str, int | None] = dict.fromkeys(
            ("kv_lengths", "kv_starts", "query_spans", "key_spans")
        )
        if self.query_spans is not None:
            others["seeds"] = 1
            others["slopes"] = 0 if self.slopes is None else self.slopes.ndim - 1
        return [others.get(name, self.q.ndim - 3) for name in _TENSOR_FIELDS]

    def require_valid_values(self) -> None:
        """Reads the integer tensors, so this is for the CPU. On a GPU the kernels clamp them."""
        if self.kv_lengths is not None and self.page_table is None:  # the binding reads those
            keys = self.k.shape[-2]
            for length in self.kv_lengths.reshape(-1).tolist():
                if not 0 <= length <= keys:
                    raise ValueError(f"kv_lengths holds {length}, and must be from 0 to k's {keys}")
        if self.windows is not None and self.windows.numel():
            _options.checked_count("a side of window", int(self.windows.min()), least=-1)
        if self.key_spans is not None:
            self._read_spans()

    def sequences(self) -> Iterator[tuple["Problem", slice, slice]]:
        """Problems that are not packed, each with the rows of q and of k that it has.

        For a packed call, the host must wait for the offsets.
        """
        if self.query_spans is None:
            yield self, slice(0, None), slice(0, None)
            return
        unpacked = self._replace(query_spans=None, key_spans=None)
        for index, (rows, keys) in enumerate(zip(*self._read_spans(), strict=True)):
            q, k, v = self.q[:, rows], self.k[:, keys], self.v[:, keys]
            seeds = None if self.seeds is None else self.seeds[index]
            slopes = (
                self.slopes if self.slopes is None or self.slopes.ndim == 1 else self.slopes[index]
            )
            yield unpacked._replace(q=q, k=k, v=v, seeds=seeds, slopes=slopes), rows, keys

    def _read_spans(self) -> tuple[list[slice], list[slice]]:
        assert self.query_spans is not None
        assert self.key_spans is not None
        return (
            _options.read_spans("q_offsets", self.query_spans, self.q.shape[-2]),
            _options.read_spans("kv_offsets", self.key_spans, self.k.shape[-2]),
        )


DIFFERENTIABLE_FIELDS = ("q", "k", "v", "mask", "sinks")

_TENSOR_FIELDS = [
    x for x, kind in Problem.__annotations__.items() if kind in (Tensor, Tensor | None)
]
_NUMBER_FIELDS = [name for name in Problem._fields if name not in _TENSOR_FIELDS]
_get_tensors = itemgetter(*map(Problem._fields.index, _TENSOR_FIELDS))
_get_numbers = itemgetter(*map(Problem._fields.index, _NUMBER_FIELDS))
_in_field_order = itemgetter(*map((_TENSOR_FIELDS + _NUMBER_FIELDS).index, Problem._fields))


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | SparseMask | None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    spans: tuple[Tensor | None, Tensor | None] = (None, None),
    from_start: bool = False,
    tokens_first: bool = False,
    group_ends: int = 0,
    pages: Pages | None = None,
) -> Problem:
    """Checks the options, and draws dropout's seeds. The caller has checked the other tensors."""
    if causal is not True and causal is not False:
        require_flag("causal", causal)
    scale = _options.checked_scale(scale, q.shape[-1])
    windows, left, right = (None, -1, -1) if window is None else _options.checked_window(window, q)
    if type(keep_first) is not int or keep_first != 0:
        keep_first = _options.checked_count("keep_first", keep_first, least=0)
    softcap = 0.0 if softcap is None else _options.checked_positive("softcap", softcap)
    slopes = None if alibi_slopes is None else _options.checked_slopes(alibi_slopes, q)
    sinks = None if sinks is None else _options.checked_per_head("sinks", sinks, q)
    kv_lengths = None if kv_lengths is None else _options.checked_lengths(kv_lengths, q)
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = _options.checked_rate("dropout_p", dropout_p)
    (query_spans, key_spans), seeds = spans, None
    if dropout_p:
        batch = q.shape[:-3] if query_spans is None else query_spans.shape[:1]
        seeds = _dropout.draw_seeds((*batch, q.shape[-3]), q.device)
    page_table = k_scales = v_scales = None
    if pages is not None:
        k, v, page_table, kv_lengths, k_scales, v_scales = pages
    mask_cells, mask_bits, deterministic, kv_starts = None, None, False, None
    if type(mask) is SparseMask:
        (mask_cells, mask_bits), mask = tensors_of(mask, q.ndim), None
    # Each variable has its field's name. Keywords would take a tenth of a small call's time.
    return tuple.__new__(Problem, (
        q, k, v, mask, sinks, slopes, windows, kv_lengths, query_spans, key_spans, seeds,
        scale, softcap, dropout_p, causal, from_start, left, right, keep_first, tokens_first,
        page_table, k_scales, v_scales, group_ends, mask_cells, mask_bits, deterministic,
        kv_starts,
    ))  # fmt: skip

"""One call of a transformers attention layer whose cache is ours.

The model's mask is about positions, but a KV head that has dropped tokens holds each later one at
an earlier index. The kernels' own options count indices, and so serve wherever the keys that they
reach have no gaps. All else becomes a mask, through the position that is stored with each key.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.caches._cache_layer import CacheLayer
from attnhead_ext.caches._page_table import MaskView, PageTable
from attnhead_ext.caches._pool import sent_to
from attnhead_ext.capture import (
    BackendArguments,
    CachedTokens,
    Visible,
    current_generation,
    shown,
    usual_visible,
)
from attnhead_ext.compat import torch_internals
from attnhead_ext.spec import Problem

_PIECE = 512  # queries at a time, where a window drops keys as a long prompt goes through


@dataclass
class SharedKeys:
    """In one call of a model whose later layers read earlier ones' keys. None may go until then."""

    layers: list[CacheLayer]
    readers: int  # that have yet to attend


class NewTokens(CachedTokens):
    """What a model gets back from `update`, for K and for V, and hands to the back end.

    Pages are no tensor, and code that took them for one would be wrong. So all else is refused.
    """

    __slots__ = ("_cache_layer", "_k", "_seen", "_sharing", "_v")

    def __init__(
        self, cache_layer: CacheLayer, k: Tensor, v: Tensor, sharing: SharedKeys | None
    ) -> None:
        self._cache_layer, self._k, self._v, self._seen = cache_layer, k, v, cache_layer.seen
        self._sharing = sharing

    def to(self, device: torch.device, **_: Any) -> "NewTokens":
        """A layer that shares them moves them to its own device."""
        return self if device == self._k.device else self._refuse()

    def step(
        self, layer: Any, query: Tensor, mask: Tensor | None, scale: float | None, options: Any
    ) -> Tensor | None:
        cache = self._cache_layer
        if self._sharing is not None:
            return None
        visible = usual_visible(mask, cache.seen + self._k.shape[-2], query, options)
        if visible is None or cache.plan.heads != layer.heads or self._seen != cache.seen:
            return None
        return _decoding_step(cache, query, self._k, self._v, visible, scale, layer.kv_of_head)

    def unpacked(self, heads: tuple[int, ...]) -> tuple[Tensor, Tensor, int]:
        if self._seen != self._cache_layer.seen and self._sharing is None:
            raise NotImplementedError("this model reads its keys twice, which this cache cannot do")
        if self._cache_layer.plan.heads != heads:
            raise ValueError(
                "the cache was made for other heads than the model has: make it again after pruning"
            )
        return self._k, self._v, self._seen

    def attend(self, call: BackendArguments, is_watched: bool) -> tuple[Tensor, BackendArguments]:
        if self._seen != self._cache_layer.seen:
            out = _attend_again(self._cache_layer, call)
        else:
            out = _attend(self._cache_layer, call, not is_watched and self._sharing is None)
        return out, PagedArguments.of(call, self._cache_layer) if is_watched else call

    def finish(self) -> None:
        cache, count = self._cache_layer, self._k.shape[-2]
        cache.seen = self._seen + count  # in a layer with no heads, nothing else has counted them
        done = [cache]
        if self._sharing is not None:
            self._sharing.readers -= 1
            done = [] if self._sharing.readers else self._sharing.layers
        for layer in done:
            layer.drop_unseen()
            if count > 1:
                layer.trim()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, _: object) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse()

    @staticmethod
    def _refuse() -> NoReturn:
        raise RuntimeError(
            "only our back end can read this cache. If the model has left it, call attach again. "
            "A model that works on its cached keys outside attention cannot use this cache"
        )


def _attend(cache: CacheLayer, call: BackendArguments, may_drop: bool) -> Tensor:
    """Stores the call's K and V, the new tokens. Returns [batch, queries, heads, dim]."""
    if call.dropout_p:
        raise NotImplementedError("this cache takes no dropout: put the model in eval mode")
    if call.visible.offsets is not None:
        raise NotImplementedError("this cache takes no packed sequences: pad them into a batch")
    queries = call.q.shape[2]
    masks = _masks(call, cache.seen + queries)
    cache.prepare(call)
    if torch.is_grad_enabled() and not call.q.requires_grad:
        # Backward must come here to be refused, even if only K or V needs a gradient.
        needs_gradient = call.k.requires_grad or call.v.requires_grad
        call = replace(call, q=call.q.detach().requires_grad_()) if needs_gradient else call
    call, real = _levelled(cache, call), _real_queries(cache, call, cache.seen)
    if real is not None and not _may_wait_for_padding(cache, real):
        # The books cannot leave padding out, and a GPU cannot raise for it, so its rows get NaN.
        if queries > 1:  # a single token that is padding ends its sequence
            call = replace(call, q=call.q.where(real.all(1)[:, None, None, None], torch.nan))
        real = None
    if queries <= _PIECE or not (call.visible.causal and any(cache.reaches)):
        return _attend_piece(cache, call, masks, real)
    outs = []
    for start in range(0, queries, _PIECE):
        own = slice(start, start + _PIECE)
        piece = replace(call, q=call.q[:, :, own], k=call.k[:, :, own], v=call.v[:, :, own])
        of_piece = [_rows(mask, own) for mask in masks], None if real is None else real[:, own]
        outs.append(_attend_piece(cache, piece, *of_piece))
        if may_drop:
            cache.drop_unseen()
    return torch.cat(outs, 1)


def _attend_again(cache: CacheLayer, call: BackendArguments) -> Tensor:
    """For a layer that shares the keys of another, which has stored the new ones."""
    assert cache.table is not None
    queries, call, order = call.q.shape[2], _levelled(cache, call), None
    masks = _masks(call, cache.seen)
    if (
        any(cache.padding)
        and (real := _real_queries(cache, call, cache.seen - queries)) is not None
    ):
        call, masks, order = _with_padding_first(call, masks, real)
    with cache.table.pool.lock:
        mask = _mask_by_index(cache, cache.table, call, masks, order)
        return _in_order(_problem(cache, call, cache.table.pages(), mask), order)


def _masks(call: BackendArguments, keys: int) -> list[Tensor]:
    given = (call.visible.mask, call.bias)
    checked = (spec.checked_mask("attention_mask", x, ("query", call.q), keys) for x in given)
    return [mask for mask in checked if mask is not None]


def _with_padding_first(
    call: BackendArguments, masks: list[Tensor], real: Tensor
) -> tuple[BackendArguments, list[Tensor], Tensor]:
    """The last query sits at the last key, and padding is not stored. Also returns the order."""
    order = real.byte().argsort(dim=1, stable=True)[:, None, :, None]
    masks = [x if x.shape[2] == 1 else x.take_along_dim(order, 2) for x in masks]
    return replace(call, q=call.q.take_along_dim(order, 2)), masks, order


def _in_order(problem: Problem, order: Tensor | None) -> Tensor:
    """The output, with the queries back in their places."""
    if problem.q.shape[1] > spec.MAX_UNEVEN_HEADS:
        problem = spec.with_even_groups(problem)
    out = autograd.attend_paged(problem, needs_lse=False)[0].transpose(1, 2)
    return out if order is None else out.take_along_dim(order.argsort(2).transpose(1, 2), 1)


def _rows(mask: Tensor, queries: slice) -> Tensor:
    return mask if mask.shape[2] == 1 else mask[:, :, queries]


def _decoding_step(
    cache: CacheLayer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Visible,
    scale: float | None,
    kv_of_head: list[int] | None,
) -> Tensor | None:
    """`_attend` for one new token with no other options, in one call of the binding.

    None for any other call, and then nothing has changed.
    """
    table, mask = cache.table, visible.mask
    if (
        table is None
        or q.shape[::2] != (table.batch, 1)
        or k.shape[:3] != (table.batch, table.kv_heads, 1)
        or k.dtype != cache.dtype
        or torch_internals.is_any_autocast_on()
        or (cache.channels is not None and not autograd.is_ordinary((q,)))  # or it is scaled twice
    ):
        return None
    call = BackendArguments(q, k, v, visible, scale, 0.0, None, None, None, kv_of_head, None)
    if (real := _real_queries(cache, call, cache.seen)) is not None and _may_wait_for_padding(
        cache, real
    ):
        return None
    call = _levelled(cache, call)
    with table.pool.lock:
        if (planned := _in_one_launch(cache, call, [] if mask is None else [mask])) is None:
            return None
        if (out := autograd.step_at_once(*planned, (call.q, call.k, v, mask))) is not None:
            cache.appended(planned[0])
            cache.drop_unseen()
        return out


def _levelled(cache: CacheLayer, call: BackendArguments) -> BackendArguments:
    if (channels := cache.channels) is None:
        return call
    return replace(call, q=call.q * channels.scales_by_head, k=channels.levelled(call.k))


def _attend_piece(
    cache: CacheLayer, call: BackendArguments, masks: list[Tensor], real: Tensor | None
) -> Tensor:
    """With `real`, [batch, queries], the others are not stored."""
    assert cache.table is not None
    end, order = cache.seen + call.q.shape[2], None
    masks = [x if x.shape[3] <= end else x[..., :end] for x in masks]  # as they are of all pieces
    with cache.table.pool.lock:  # a copy in another thread may move the pages
        if real is None and (planned := _in_one_launch(cache, call, masks)) is not None:
            given, problem = planned
            autograd.append(given)
            cache.appended(given)
        else:
            if real is None:
                cache.append(call.k, call.v)
            else:
                cache.append_without_padding(call.k, call.v, real)
                call, masks, order = _with_padding_first(call, masks, real)
            mask = _mask_by_index(cache, cache.table, call, masks, order)
            problem = _problem(cache, call, cache.table.pages(), mask)
        return _in_order(problem, order)


def _in_one_launch(
    cache: CacheLayer, call: BackendArguments, masks: list[Tensor]
) -> tuple[spec.Append, Problem] | None:
    """What stores the new tokens, and the problem that it completes. None if the mask by index
    needs more than that launch can do, which is key masks and windows for a single query."""
    window, view = _masked_window(cache, call), None
    if window is not None or (masks and cache.has_gaps):
        _, heads, queries, _ = call.q.shape
        is_of_keys = [x.dtype == torch.bool and x.shape[1:3] == (1, 1) for x in masks] in (
            [],
            [True],
        )
        if not is_of_keys or queries > 1 or (call.kv_of_head and heads > spec.MAX_UNEVEN_HEADS):
            return None
        earliest = 0 if window is None else cache.seen + 1 - window
        view = MaskView(heads, masks[0] if masks else None, earliest, call.group_ends)
    given = cache.appending(call.k, call.v, view)
    assert given.page_table is not None
    assert given.new_lengths is not None
    pages = spec.Pages(
        given.k, given.v, given.page_table, given.new_lengths, given.k_scales, given.v_scales
    )
    mask = given.shown if view else reduce(spec.both_masks, masks, None)
    return given, _problem(cache, call, pages, mask)


def _problem(
    cache: CacheLayer, call: BackendArguments, pages: spec.Pages, mask: Tensor | None
) -> Problem:
    return spec.describe(
        call.q,
        pages.k,
        pages.v,
        mask,
        causal=call.visible.causal,
        scale=call.scale,
        window=_window(cache, call),
        keep_first=cache.keep_first,
        softcap=call.softcap,
        sinks=call.sinks,
        tokens_first=True,
        group_ends=call.group_ends,
        pages=pages,
    )


def _real_queries(cache: CacheLayer, call: BackendArguments, first: int) -> Tensor | None:
    """[batch, queries], if some may be padding that would take up room in a head's own window."""
    if call.visible.mask is None or all(x == call.model_window for x in cache.reaches):
        return None
    real = call.real_queries(first).real.expand(len(call.q), -1)
    return None if autograd.is_free_to_read(real) and real.all() else real


def _may_wait_for_padding(cache: CacheLayer, real: Tensor) -> bool:
    """On a GPU that is only in a prompt: some sequence has yet to begin, or generate says so."""
    generation = current_generation()
    is_prompt = generation is not None and cache.seen < (generation.prompt or 0)
    return is_prompt or cache.seen in cache.padding or autograd.is_free_to_read(real)


def _masked_window(cache: CacheLayer, call: BackendArguments) -> int | None:
    """The model's window, where the kernels' own cannot stand for it."""
    return call.model_window if cache.is_scattered or cache.keep_first else None


def _window(cache: CacheLayer, call: BackendArguments) -> spec.Window | None:
    right = -1 if call.visible.window is None else call.visible.window[1]
    window = call.model_window
    if window is None and not any(cache.reaches):
        return None if right == -1 else (-1, right)
    lefts = [
        min(x - 1 for x in (reach, window) if x) if reach or window else -1
        for reach in cache.reaches
    ]
    if len(set(lefts)) == 1:
        return lefts[0], right
    sides = [(lefts[x], right) for x in cache.kv_of_head]
    if cache.sent_windows is None or cache.sent_windows[0] != sides:
        cache.sent_windows = sides, sent_to(call.q.device, sides)
    return cache.sent_windows[1]


def _mask_by_index(
    cache: CacheLayer,
    table: PageTable,
    call: BackendArguments,
    masks: list[Tensor],
    order: Tensor | None,
) -> Tensor | None:
    """[batch, heads, queries or 1, keys], once the queries are stored. They may be in `order`."""
    window = _masked_window(cache, call)
    positions = spec.select(table.positions().clamp(0, cache.seen - 1), 1, cache.kv_of_head)
    positions, (batch, heads, queries, _) = positions[:, :, None], call.q.shape
    parts = [
        x.expand(batch, heads, -1, max(x.shape[3], cache.seen)).gather(
            3, positions.expand(-1, -1, x.shape[2], -1)
        )
        for x in map(spec.without_expansion, masks)
    ]
    if window is not None:
        own = torch.arange(queries, device=call.q.device)[:, None] if order is None else order
        parts.append(positions > own + (cache.seen - queries - window))
    return reduce(spec.both_masks, parts, None)


def _fields_of(call: BackendArguments) -> dict[str, Any]:
    return {x.name: getattr(call, x.name) for x in fields(BackendArguments) if x.init}


def _with_shape_of_all(call: BackendArguments, keys: int) -> BackendArguments:
    """Its K and V have no elements, but the shape of all the tokens seen."""
    k, v = (x.new_empty(*x.shape[:2], keys, x.shape[3], device="meta") for x in (call.k, call.v))
    return replace(call, k=k, v=v)


@dataclass
class PagedArguments(BackendArguments):
    """As hooks see it: every token at its position, and hidden from the heads that dropped it."""

    cache: CacheLayer

    @staticmethod
    def of(call: BackendArguments, cache: CacheLayer) -> "PagedArguments":
        shaped = _with_shape_of_all(call, cache.seen)
        return PagedArguments(**_fields_of(shaped), cache=cache)

    def without_tokens(self) -> BackendArguments:
        """What it says of its layer."""
        return replace(BackendArguments(**_fields_of(self)), q=self.q.to("meta"), bias=None)

    def problem_in_place(self, may_pack: bool = True) -> Problem:
        return self._dense

    @cached_property
    def _dense(self) -> Problem:
        cache, q = self.cache, self.q
        k, v, held = cache.by_position()
        problem = BackendArguments.problem_in_place(replace(self, k=k, v=v))
        visible = spec.select(held, 1, cache.kv_of_head)[:, :, None]
        if self.model_window is None and not any(cache.padding) and any(cache.reaches):
            options = spec.describe(q, k, v, None, window=_window(cache, self))
            problem = problem._replace(
                windows=options.windows, left=options.left, keep_first=cache.keep_first
            )
        elif any(reach != self.model_window for reach in cache.reaches):
            visible = visible & self._in_reach()
        return problem._replace(mask=spec.both_masks(problem.mask, visible))

    def _in_reach(self) -> Tensor:
        """[batch, heads, queries, tokens]. A head's own window counts real tokens."""
        cache, mask = self.cache, self.visible.mask
        real = torch.ones(1, 1, 1, cache.seen, dtype=torch.bool, device=self.q.device)
        if mask is not None and any(cache.padding):
            real = real & shown(spec.without_expansion(mask)).any(2, True).any(1, True)
        ranks = real.cumsum(3)
        own = [x if x and x != self.model_window else cache.seen for x in cache.reaches]
        reaches = sent_to(self.q.device, [own[x] for x in cache.kv_of_head])[:, None, None]
        is_late = ranks > ranks[..., -self.q.shape[2] :].mT - reaches
        return is_late | (ranks <= cache.keep_first)

"""One call of a transformers attention layer whose cache is ours.

The model's mask is about positions, but a KV head that has dropped tokens holds each later one at
an earlier index. The kernels' own options count indices, and so serve wherever the keys that they
reach have no gaps. All else becomes a mask, through the position that is stored with each key.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from attnhead_ext import autograd, hooks, spec
from attnhead_ext.hf._cache_layer import CacheLayer
from attnhead_ext.hf._call import Call
from attnhead_ext.hf._page_table import PageTable
from attnhead_ext.hf._pool import sent_to
from attnhead_ext.spec import Problem

_PIECE = 512  # queries at a time, where a window drops keys as a long prompt goes through


def attend(cache: CacheLayer, call: Call, may_drop: bool) -> Tensor:
    """Stores the call's K and V, the new tokens. Returns [batch, queries, heads, dim]."""
    if call.dropout_p:
        raise NotImplementedError("this cache takes no dropout: put the model in eval mode")
    if call.visible.offsets is not None:
        raise NotImplementedError("this cache takes no packed sequences: pad them into a batch")
    first, queries = cache.seen, call.q.shape[2]
    check = partial(
        spec.checked_mask, "attention_mask", per_query=("query", call.q), keys=first + queries
    )
    masks = [x for x in map(check, (call.visible.mask, call.bias)) if x is not None]
    cache.prepare(call)
    if torch.is_grad_enabled() and not call.q.requires_grad:
        # Backward must come here to be refused, even if only K or V needs a gradient.
        needs_gradient = call.k.requires_grad or call.v.requires_grad
        call = replace(call, q=call.q.detach().requires_grad_()) if needs_gradient else call
    if queries <= _PIECE or not (call.visible.causal and any(cache.reaches)):
        return _attend_piece(cache, call, masks)
    outs = []
    for start in range(0, queries, _PIECE):
        own = slice(start, start + _PIECE)
        piece = replace(call, q=call.q[:, :, own], k=call.k[:, :, own], v=call.v[:, :, own])
        outs.append(_attend_piece(cache, piece, [_rows(mask, own) for mask in masks]))
        if may_drop:
            cache.drop_unseen()
    return torch.cat(outs, 1)


def _rows(mask: Tensor, queries: slice) -> Tensor:
    return mask if mask.shape[2] == 1 else mask[:, :, queries]


def _attend_piece(cache: CacheLayer, call: Call, masks: list[Tensor]) -> Tensor:
    first = cache.seen
    if cache.keep_first and call.visible.mask is not None and first in cache.padding:
        cache.append_without_padding(call.k, call.v, _real_queries(call, masks[0], first))
    else:
        cache.append(call.k, call.v)
    assert cache.table is not None
    with cache.table.pool.lock:  # a copy in another thread may move the pages
        pages = cache.table.pages()
        problem = spec.describe(
            call.q,
            pages.k,
            pages.v,
            _mask_by_index(cache, cache.table, call, masks),
            causal=call.visible.causal,
            scale=call.scale,
            window=_window(cache, call),
            keep_first=cache.keep_first,
            softcap=call.softcap,
            sinks=call.sinks,
            tokens_first=True,
            group_ends=0 if call.kv_of_head is None else spec.group_ends(call.kv_of_head),
        )
        problem = pages.put_in(problem)
        if call.q.shape[1] > spec.MAX_UNEVEN_HEADS:
            problem = spec.with_even_groups(problem)
        return autograd.attend_paged(problem, needs_lse=False)[0].transpose(1, 2)


def _real_queries(call: Call, mask: Tensor, first: int) -> Tensor:
    """[batch, queries]"""
    earlier = _with_shape_of_all(call, mask.shape[-1])
    return hooks.sees_itself(earlier, mask, first)


def _window(cache: CacheLayer, call: Call) -> spec.Window | None:
    right = -1 if call.visible.window is None else call.visible.window[1]
    window = call.model_window
    lefts = [
        min(x - 1 for x in (reach, window) if x) if reach or window else -1
        for reach in cache.reaches
    ]
    if len(set(lefts)) == 1:
        return lefts[0], right
    return sent_to(call.q.device, [(lefts[x], right) for x in cache.kv_of_head])


def _mask_by_index(
    cache: CacheLayer, table: PageTable, call: Call, masks: list[Tensor]
) -> Tensor | None:
    """[batch, heads, queries or 1, keys]"""
    window = call.model_window if cache.is_scattered or cache.keep_first else None
    if not masks and window is None:
        return None
    positions = spec.select(table.positions().clamp(0, cache.seen - 1), 1, cache.kv_of_head)
    positions, (batch, heads, queries, _) = positions[:, :, None], call.q.shape
    parts = [
        x.expand(batch, heads, -1, max(x.shape[3], cache.seen)).gather(
            3, positions.expand(-1, -1, x.shape[2], -1)
        )
        for x in map(spec.without_expansion, masks)
    ]
    if window is not None:
        parts.append(positions > _query_positions(cache, queries, call.q.device) - window)
    return reduce(spec.both_masks, parts, None)


def _query_positions(cache: CacheLayer, queries: int, device: torch.device) -> Tensor:
    """[queries, 1], once they are stored."""
    return torch.arange(cache.seen - queries, cache.seen, device=device)[:, None]


def _with_shape_of_all(call: Call, keys: int) -> Call:
    """Its K and V have no elements, but the shape of all the tokens seen."""
    k, v = (x.new_empty(*x.shape[:2], keys, x.shape[3], device="meta") for x in (call.k, call.v))
    return replace(call, k=k, v=v)


@dataclass
class PagedCall(Call):
    """As hooks see it: every token at its position, and hidden from the heads that dropped it."""

    cache: CacheLayer

    @staticmethod
    def of(call: Call, cache: CacheLayer) -> "PagedCall":
        shaped = _with_shape_of_all(call, cache.seen)
        return PagedCall(*(getattr(shaped, x.name) for x in fields(Call)), cache)  # type: ignore[call-arg]

    def problem_in_place(self, may_pack: bool = True) -> Problem:
        return self._dense

    @cached_property
    def _dense(self) -> Problem:
        cache, q = self.cache, self.q
        k, v, held = self._by_position()
        problem = Call.problem_in_place(replace(self, k=k, v=v))
        visible = spec.select(held, 1, cache.kv_of_head)[:, :, None]
        if self.model_window is None and not any(cache.padding) and any(cache.reaches):
            options = spec.describe(q, k, v, None, window=_window(cache, self))
            problem = problem._replace(
                windows=options.windows, left=options.left, keep_first=cache.keep_first
            )
        elif any(reach != self.model_window for reach in cache.reaches):
            visible = visible & self._in_reach()
        return problem._replace(mask=spec.both_masks(problem.mask, visible))

    def _by_position(self) -> tuple[Tensor, Tensor, Tensor]:
        """K, V, and which of their tokens are held, [batch, kv heads, tokens]."""
        seen, table = self.cache.seen, self.cache.table
        assert table is not None
        with table.pool.lock:
            pages, positions = table.pages(), table.positions()
            stored = [
                spec.read_pages(x, scales, pages.page_table, self.q.dtype)
                for x, scales in ((pages.k, pages.k_scales), (pages.v, pages.v_scales))
            ]
        used = torch.arange(positions.shape[2], device=table.device) < pages.kv_lengths[..., None]
        places = positions.where(used, seen)[..., None]  # one more place takes the unused slots
        k, v, held = (
            x.new_zeros(*x.shape[:2], seen + 1, x.shape[3]).scatter(2, places.expand_as(x), x)
            for x in (*stored, used[..., None])
        )
        return k[:, :, :seen], v[:, :, :seen], held[:, :, :seen, 0]

    def _in_reach(self) -> Tensor:
        """[batch, heads, queries, tokens]"""
        cache, device = self.cache, self.q.device
        reaches = sent_to(device, [cache.reaches[x] or cache.seen for x in cache.kv_of_head])
        keys, starts = torch.arange(cache.seen, device=device), sent_to(device, cache.padding)
        is_late = keys > _query_positions(cache, self.q.shape[2], device) - reaches[:, None, None]
        return is_late | (keys < starts[:, None, None, None] + cache.keep_first)

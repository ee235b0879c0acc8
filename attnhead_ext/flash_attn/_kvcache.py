"""`flash_attn_with_kvcache`: appending to a cache in place, and attending over it."""

from typing import Any

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.flash_attn._arguments import flash_lse, heads_first, options_of, with_slopes
from attnhead_ext.functional import describe_call, observed


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v into the cache from `cache_seqlens` on, and attends. There is no gradient.

    The caches are [batch, tokens, heads, dim], or with a `block_table` [blocks, size, heads, dim].
    `num_splits` is a hint for tuning, which changes nothing here.
    """
    spec.checked_count("num_splits", num_splits, least=0)
    q, k_cache, v_cache = heads_first(q=q, k_cache=k_cache, v_cache=v_cache)
    options = options_of(softmax_scale, causal, window_size, softcap)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v go together, and with cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin go together, and with k and v")
    cache = _Cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    new = None if k is None or v is None else heads_first(k=k, v=v)
    if new is not None and rotary_cos is not None and rotary_sin is not None:
        # Without a causal limit or a window, every query is at the first new position.
        count = q.shape[2] if causal or options["window"] else 1
        q = _rotated(q, cache.positions(count), rotary_cos, rotary_sin, rotary_interleaved)
        new[0] = _rotated(
            new[0], cache.positions(new[0].shape[2]), rotary_cos, rotary_sin, rotary_interleaved
        )
    added = 0 if new is None else new[0].shape[2]
    if new is not None:  # every argument is checked before the cache is changed
        with_slopes(cache.problem(q, added, options, may_copy=False), alibi_slopes, len(q))
        cache.append(*new)
    problem = with_slopes(cache.problem(q, added, options), alibi_slopes, len(q))
    attend = autograd.attend if problem.page_table is None else autograd.attend_paged
    out, lse = attend(problem._replace(tokens_first=True), bool(return_softmax_lse))
    out = observed(problem, out).transpose(1, 2)
    return (out, flash_lse(lse)) if return_softmax_lse else out


class _Cache:
    """k and v are [entries or blocks, heads, tokens, dim]."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: int | Tensor | None,
        entries: Tensor | None,
        left_padding: Tensor | None,
        table: Tensor | None,
    ) -> None:
        def per_sequence(name: str, x: Tensor | None) -> Tensor | None:
            if x is not None:
                x = spec.checked_integers(name, x, q)
                spec.require_shape(name, x, "[batch]", (len(q),))
            return x

        if table is not None and not (entries is None and left_padding is None):
            raise ValueError("a block_table cannot go with cache_batch_idx or cache_leftpad")
        self._k, self._v, self._entries = k, v, per_sequence("cache_batch_idx", entries)
        self._left_padding = per_sequence("cache_leftpad", left_padding)
        self._table = None if table is None else spec.checked_integers("block_table", table, q)
        if table is None and entries is None and len(k) < len(q):
            raise ValueError(f"k_cache has {len(k)} entries, and q has {len(q)}")
        self._room = k.shape[2] * (1 if table is None else table.shape[-1])
        if not isinstance(lengths, Tensor):
            length = (
                self._room
                if lengths is None
                else spec.checked_count("cache_seqlens", lengths, least=0)
            )
            lengths = q.new_full((len(q),), length, dtype=torch.int32)
        self._lengths: Any = per_sequence("cache_seqlens", lengths)

    def positions(self, count: int) -> Tensor:
        """[batch, count]: those of the next tokens."""
        first: Tensor = self._lengths[:, None]
        return first + torch.arange(count, device=first.device)

    def append(self, k: Tensor, v: Tensor) -> None:
        for name, new, old in (("k", k, self._k), ("v", v, self._v)):
            shape = (len(self._lengths), old.shape[1], k.shape[2], old.shape[3])
            if new.shape != shape or new.dtype != old.dtype:
                raise ValueError(
                    f"{name} is {new.dtype} {list(new.transpose(1, 2).shape)}, and to go into "
                    f"its cache must be {old.dtype} {[shape[0], shape[2], shape[1], shape[3]]}"
                )
        slots, size = self.positions(k.shape[2]), self._k.shape[2]
        if self._table is not None:
            rows, slots = self._table.gather(1, slots // size), slots % size
        elif self._entries is not None:
            rows = self._entries[:, None]
        else:
            rows = torch.arange(len(k), device=k.device)[:, None]
        self._k[rows, :, slots], self._v[rows, :, slots] = k.transpose(1, 2), v.transpose(1, 2)

    def problem(
        self, q: Tensor, added: int, options: dict[str, Any], may_copy: bool = True
    ) -> spec.Problem:
        """Once `added` more tokens are in. Without `may_copy`, it only checks the arguments."""
        k, v, lengths, table = self._k, self._v, self._lengths + added, self._table
        if (
            autograd.is_free_to_read(lengths)
            and not ((lengths >= added) & (lengths <= self._room)).all()
        ):
            raise ValueError(
                f"cache_seqlens has {self._lengths.tolist()}, and with {added} new tokens each "
                f"must fit the cache's {self._room}"
            )
        can_be_pages = self._left_padding is None and k.shape[2] % spec.PAGE_STEP == 0 < k.shape[2]
        if self._entries is not None and can_be_pages:  # so that nothing is copied
            table = self._entries[:, None]
        if table is not None:
            pages = spec.checked_pages(q, spec.Pages(k, v, table, lengths, None, None))
            return pages.put_in(spec.describe(q, pages.k, pages.v, None, **options))
        if self._entries is None:
            k, v = k[: len(q)], v[: len(q)]
        else:
            k, v = (x[self._entries] if may_copy else x[:1] for x in (k, v))
        mask = None
        if self._left_padding is not None:
            mask = torch.arange(k.shape[2], device=q.device) >= self._left_padding.view(-1, 1, 1, 1)
        with torch.autocast(q.device.type, enabled=False):  # a cast would copy the cache
            return describe_call(q, k, v, mask, kv_lengths=lengths, **options)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [batch, heads, tokens, dim]. cos and sin are [positions, half of the dims that turn]."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}, "
            f"and must both be [positions, at most {x.shape[3] // 2}]"
        )
    if autograd.is_free_to_read(positions) and (positions >= len(cos)).any():
        raise ValueError(
            f"rotary_cos has {len(cos)} positions, and a token is at {int(positions.max())}"
        )
    half, dtype = cos.shape[1], spec.arithmetic_dtype(x.dtype)
    cos, sin = (table[positions][:, None].to(dtype) for table in (cos, sin))
    turning, dim = x[..., : 2 * half].to(dtype), -1 if interleaved else -2
    first, second = torch.unflatten(turning, -1, (half, 2) if interleaved else (2, half)).unbind(
        dim
    )
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)

"""Attention to the keys that an indexer chose, as in DeepSeek V3.2 and Qwen4."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext import spec
from attnhead_ext.autograd import is_free_to_read
from attnhead_ext.capture._padding import shown
from attnhead_ext.capture._transformers.mask import Visible
from attnhead_ext.functional import index_mask
from attnhead_ext.spec import SparseMask


def with_counts(visible: Visible, counts: Tensor, keys: int) -> Visible:
    """A query need not see itself, so only the counts show where it is, and which tokens are real.

    They are [batch, keys + 1]. In a static cache they start below 0, by the keys yet unused.
    """
    if counts.shape[1] != keys + 1:
        return visible
    unused = -counts[0, 0]
    places = torch.arange(keys, device=counts.device) + unused
    real = (counts.diff(dim=1).index_select(1, places.clamp(max=keys - 1)) > 0) & (places < keys)
    lengths = None if is_free_to_read(unused) and unused == 0 else keys - unused
    return replace(visible, kv_lengths=lengths, real_keys=real[:, None, None], states_padding=True)


def with_indices(visible: Visible, indices: Tensor, q: Tensor, keys: int) -> Visible:
    """`indices` is [batch, queries, count], or has heads or groups of them after its batch."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    if indices.shape[1] > 1:
        indices = indices.repeat_interleave(q.shape[1] // indices.shape[1], 1)
    return replace(visible, indices=indices.where((indices >= 0) & (indices < keys), -1).long())


def with_blocks(visible: Visible, blocks: Tensor, module: Any, q: Tensor, keys: int) -> Visible:
    """The indexer chose whole blocks of keys, and leaves causality and padding to us."""
    size = getattr(module.config, "index_block_size", None)
    if size is None or not visible.states_padding:
        raise NotImplementedError(
            f"{type(module).__name__} passed block_indices without its padding. "
            "attnhead_ext.attach(model) lets the back end see that"
        )
    indices = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
    mask = visible.real_keys if visible.mask is None else visible.mask
    return with_indices(replace(visible, causal=True, mask=mask), indices, q, keys)


def only_at(indices: Tensor, mask: Tensor | None, keys: int) -> Tensor | SparseMask:
    """One mask with the effect of both. A sparse one must be counted, for which no GPU waits."""
    at_indices = None if mask is None else _at(indices, mask, keys)
    if is_free_to_read(indices) and (at_indices is None or _only_hides(at_indices)):
        sparse: SparseMask = index_mask(
            indices if at_indices is None else indices.where(shown(at_indices), -1), keys
        )
        return sparse
    chosen = indices.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.bool)
    both = spec.both_masks(mask, chosen.scatter_(3, indices + 1, True)[..., 1:])
    assert both is not None
    return both


def chosen_keys(visible: Visible, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Visible]:
    """For one query whose heads all list the same keys: those alone, so that the work follows
    their count."""
    assert visible.indices is not None
    indices = visible.indices.sort(3).values
    is_listed = (indices >= 0) & (indices != pad(indices, (1, 0), value=-1)[..., :-1])
    if visible.kv_lengths is not None:
        is_listed &= indices < visible.kv_lengths
    mask = None if visible.mask is None else _at(indices, visible.mask, k.shape[2])
    rows, batch = indices[:, 0, 0].clamp(min=0), torch.arange(len(k), device=k.device)[:, None]
    k, v = (x.transpose(1, 2)[batch, rows].transpose(1, 2) for x in (k, v))
    return k, v, Visible(mask=spec.both_masks(mask, is_listed))


def _at(indices: Tensor, mask: Tensor, keys: int) -> Tensor:
    shape = torch.broadcast_shapes(indices.shape[:3], mask.shape[:3])
    return mask.expand(*shape, keys).gather(3, indices.clamp(min=0).expand(*shape, -1))


def _only_hides(mask: Tensor) -> bool:
    if mask.dtype == torch.bool:
        return True
    return not mask.requires_grad and bool(
        ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all()
    )

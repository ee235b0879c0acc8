"""torch's BlockMask as a sparse mask, with the meaning that compiled FlexAttention gives it.

A block that is in neither list is hidden, one in the full list is shown, and only in the others is
`mask_mod` asked. That happens at each call, with the call's own batch and heads.
"""

import operator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnhead_ext import kernels
from attnhead_ext.compat import torch_internals
from attnhead_ext.functional._sparse_mask import (
    UNKNOWN,
    Shape,
    cell_counts,
    checked_mask_function,
    filled_in,
    filled_in_without_waiting,
)
from attnhead_ext.functional._user_functions import Function
from attnhead_ext.spec import CELL_KEYS, CELL_QUERIES, HIDDEN, SHOWN, SparseMask, with_dimensions

_FEW_CELLS = 1 << 13  # 4,096 x 4,096 pairs
_ONE_BLOCK = 1 << 30  # the size of the only block of torch's mask that fits any length


def from_block_mask(mask: Any, q: Tensor, k: Tensor) -> SparseMask:
    (batch, heads, queries, _), (kv_heads, keys) = q.shape, k.shape[1:3]
    (down, across), fn = mask.BLOCK_SIZE, mask.mask_mod
    shape = (1, 1, *mask.shape)[-4:]
    fits = shape[0] in (1, batch) and shape[1] in (1, kv_heads, heads)
    if not fits or (shape[2:] != (queries, keys) and min(down, across) < _ONE_BLOCK):
        raise ValueError(
            f"block_mask was made for [batch, heads, queries, keys] = {list(shape)}, and the "
            f"scores are {[batch, heads, queries, keys]}. Only a batch or heads of 1 broadcast, "
            "and the KV heads"
        )
    if mask.kv_indices.device != q.device:
        raise ValueError(f"block_mask is on {mask.kv_indices.device}, but query is on {q.device}")
    probe = checked_mask_function("mask_mod", fn, q.device, q.shape[:3].numel() * keys)
    blocks = _kinds_of_blocks(mask, -(-keys // across))
    if shape[1] not in (1, heads):  # each head has the lists of its KV head
        blocks = blocks.repeat_interleave(heads // kv_heads, 1)
    sizes = [
        n if probe is not None and probe.reads(at) else -1 for at, n in enumerate((batch, heads))
    ]
    blocks, (rows, columns) = blocks.expand(*sizes, -1, -1), cell_counts(queries, keys)
    if down % CELL_QUERIES == 0 and across % CELL_KEYS == 0:  # so each cell lies in one block
        row = torch.arange(rows, device=q.device) // (down // CELL_QUERIES)
        column = torch.arange(columns, device=q.device) // (across // CELL_KEYS)
        cells = blocks[:, :, row[:, None], column].int().contiguous()
        return _filled_in(mask, fn, cells, (batch, heads, queries, keys))

    def with_lists(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        kind = blocks[b, h, i // down, j // across]
        return (kind == SHOWN) | (kind == UNKNOWN) & fn(b, h, i, j)

    cells = blocks.new_full((*blocks.shape[:2], rows, columns), UNKNOWN, dtype=torch.int32)
    return _filled_in(mask, with_lists, cells, (batch, heads, queries, keys))


def _filled_in(mask: Any, fn: Function, cells: Tensor, shape: Shape) -> SparseMask:
    if kernels.is_on_host(cells):
        return filled_in(fn, cells, shape)
    return filled_in_without_waiting(fn, cells, shape, _most_unknown(mask, cells))


def _most_unknown(mask: Any, cells: Tensor) -> int:
    """Asking about every cell is cheap for a small mask. For a large one it would take as long as
    dense attention, so the host counts them once, and again only if the mask's lists change."""
    is_captured = cells.is_cuda and torch.cuda.is_current_stream_capturing()
    if cells.numel() <= _FEW_CELLS or is_captured:  # a graph may be replayed on other lists
        return cells.numel()
    lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    versions = [torch_internals.version_of(x) for x in lists if x is not None]
    known = _counted.get(mask)
    if known is None or not known.is_for(lists, versions, cells.shape):
        known = _counted[mask] = _Count(lists, versions, cells.shape, int((cells == UNKNOWN).sum()))
    return known.unknown


class _Count(NamedTuple):
    lists: tuple[Tensor | None, ...]
    versions: list[int | None]
    shape: torch.Size
    unknown: int

    def is_for(self, lists: tuple[Any, ...], versions: list[int | None], shape: torch.Size) -> bool:
        are_same = all(map(operator.is_, lists, self.lists)) and None not in versions
        return are_same and (versions, shape) == (self.versions, self.shape)


_counted: WeakKeyDictionary[Any, _Count] = WeakKeyDictionary()  # by BlockMask


def _kinds_of_blocks(mask: Any, columns: int) -> Tensor:
    """[batch, heads, rows, columns] of HIDDEN, SHOWN or UNKNOWN."""
    indices = with_dimensions(mask.kv_indices, 4)
    kinds = indices.new_full((*indices.shape[:3], columns + 1), HIDDEN, dtype=torch.int8)
    for counts, indices, kind in (
        (mask.kv_num_blocks, mask.kv_indices, UNKNOWN),
        (mask.full_kv_num_blocks, mask.full_kv_indices, SHOWN),
    ):
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            places = indices.long().where(is_listed, columns).clamp(max=columns)  # one spare column
            kinds.scatter_(3, with_dimensions(places, 4).expand(*kinds.shape[:3], -1), kind)
    return kinds[..., :columns]

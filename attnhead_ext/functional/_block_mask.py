"""torch's BlockMask as a sparse mask, with the meaning that compiled FlexAttention gives it.

A block that is in neither list is hidden, one in the full list is shown, and only in the others is
`mask_mod` asked. That happens at each call, with the call's own batch and heads.
"""

from typing import Any

import torch
from torch import Tensor

from attnhead_ext.functional._sparse_mask import (
    UNKNOWN,
    cell_counts,
    checked_mask_function,
    filled_in,
)
from attnhead_ext.spec import CELL_KEYS, CELL_QUERIES, HIDDEN, SHOWN, SparseMask, with_dimensions

_ONE_BLOCK = 1 << 30  # the size of the only block of torch's mask that fits any length


def from_block_mask(mask: Any, q: Tensor, keys: int) -> SparseMask:
    batch, heads, queries, _ = q.shape
    (down, across), fn = mask.BLOCK_SIZE, mask.mask_mod
    shape = (1, 1, *mask.shape)[-4:]
    fits = shape[0] in (1, batch) and shape[1] in (1, heads)
    if not fits or (shape[2:] != (queries, keys) and min(down, across) < _ONE_BLOCK):
        raise ValueError(
            f"block_mask was made for [batch, heads, queries, keys] = {list(shape)}, and the "
            f"scores are {[batch, heads, queries, keys]}. Only a batch or heads of 1 broadcast"
        )
    if mask.kv_indices.device != q.device:
        raise ValueError(f"block_mask is on {mask.kv_indices.device}, but query is on {q.device}")
    probe = checked_mask_function("mask_mod", fn, q.device, q.shape[:3].numel() * keys)
    blocks = _kinds_of_blocks(mask, -(-keys // across))
    sizes = [
        n if probe is not None and probe.reads(at) else -1 for at, n in enumerate((batch, heads))
    ]
    blocks, (rows, columns) = blocks.expand(*sizes, -1, -1), cell_counts(queries, keys)
    if down % CELL_QUERIES == 0 and across % CELL_KEYS == 0:  # so each cell lies in one block
        row = torch.arange(rows, device=q.device) // (down // CELL_QUERIES)
        column = torch.arange(columns, device=q.device) // (across // CELL_KEYS)
        cells = blocks[:, :, row[:, None], column].int().contiguous()
        return filled_in(fn, cells, (batch, heads, queries, keys))

    def with_lists(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        kind = blocks[b, h, i // down, j // across]
        return (kind == SHOWN) | (kind == UNKNOWN) & fn(b, h, i, j)

    cells = blocks.new_full((*blocks.shape[:2], rows, columns), UNKNOWN, dtype=torch.int32)
    return filled_in(with_lists, cells, (batch, heads, queries, keys))


def _kinds_of_blocks(mask: Any, columns: int) -> Tensor:
    """[batch, heads, rows, columns] of HIDDEN, SHOWN or UNKNOWN."""
    indices = with_dimensions(mask.kv_indices, 4)
    kinds = indices.new_full((*indices.shape[:3], columns + 1), HIDDEN, dtype=torch.uint8)
    for counts, indices, kind in (
        (mask.kv_num_blocks, mask.kv_indices, UNKNOWN),
        (mask.full_kv_num_blocks, mask.full_kv_indices, SHOWN),
    ):
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            places = indices.long().where(is_listed, columns).clamp(max=columns)  # one spare column
            kinds.scatter_(3, with_dimensions(places, 4).expand(*kinds.shape[:3], -1), kind)
    return kinds[..., :columns]

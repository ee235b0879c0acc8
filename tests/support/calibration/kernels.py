"""Kernels for which Triton picks the layouts, copies and barriers."""

import triton
import triton.language as tl


@triton.jit
def product(
    left, right, out, rows, columns, depth, left_down, left_across, right_down, right_across,
    TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """out = left @ right, with ragged edges. Each `down` and `across` is a stride."""
    row = (64 * tl.program_id(0) + tl.arange(0, 64))[:, None]
    column = (TILE_COLUMNS * tl.program_id(1) + tl.arange(0, TILE_COLUMNS))[None, :]
    sums = tl.zeros((64, TILE_COLUMNS), tl.float32)
    for step in range(tl.cdiv(depth, TILE_DEPTH)):
        inner = step * TILE_DEPTH + tl.arange(0, TILE_DEPTH)
        left_at = left + row * left_down + inner[None, :] * left_across
        right_at = right + inner[:, None] * right_down + column * right_across
        sums += tl.dot(
            tl.load(left_at, (row < rows) & (inner[None, :] < depth), other=0),
            tl.load(right_at, (inner[:, None] < depth) & (column < columns), other=0),
        )
    tl.store(out + row * columns + column, sums, (row < rows) & (column < columns))


@triton.jit
def attention(q, k, v, out, keys, DIM: tl.constexpr):
    """64 queries, unscaled and with no shift. The weights go from one product to the next in
    registers, and their sums cross lanes."""
    tile = tl.arange(0, 64)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    queries = tl.load(q + tile)
    numerator, denominator = tl.zeros((64, DIM), tl.float32), tl.zeros((64,), tl.float32)
    for start in range(0, keys * DIM, 64 * DIM):
        weights = tl.exp2(tl.dot(queries, tl.trans(tl.load(k + start + tile))))
        denominator += tl.sum(weights, axis=1)
        numerator += tl.dot(weights.to(queries.dtype), tl.load(v + start + tile))
    tl.store(out + tile, numerator / denominator[:, None])


@triton.jit
def mapped_product(left, right, out, depth):
    """out = left @ right, all three through tensor maps."""
    row, column = out.block_shape[0] * tl.program_id(0), out.block_shape[1] * tl.program_id(1)
    sums = tl.zeros(out.block_shape, tl.float32)
    for inner in range(0, depth, left.block_shape[1]):
        sums += tl.dot(left.load([row, inner]), right.load([inner, column]))
    out.store([row, column], sums.to(out.dtype))


@triton.jit
def _dense_offsets(shape):
    planes = tl.arange(0, shape[0])[:, None, None] * shape[1]
    return (planes + tl.arange(0, shape[1])[None, :, None]) * shape[2] + tl.arange(0, shape[2])


@triton.jit
def read_box(source, out, plane, row, column):
    """TMA in and plain stores out, which ties TMA's swizzle to Triton's own addressing."""
    tl.store(out + _dense_offsets(source.block_shape), source.load([plane, row, column]))


@triton.jit
def write_box(source, out, plane, row, column):
    """Plain loads in and TMA out."""
    out.store([plane, row, column], tl.load(source + _dense_offsets(out.block_shape)))


@triton.jit
def read_4d_box(source, out, batch, plane, row, column):
    box = source.load([batch, plane, row, column]).reshape(source.block_shape[1:])
    tl.store(out + _dense_offsets(box.shape), box)


@triton.jit
def add_atomically(source, out, SIZE: tl.constexpr):
    """On sm_90 each thread adds four floats at once."""
    offsets = tl.arange(0, SIZE)
    tl.store(out + offsets, offsets.to(tl.float32))
    tl.atomic_add(out + offsets, tl.load(source + offsets), sem="relaxed")

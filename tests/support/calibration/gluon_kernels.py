"""Hopper kernels in Triton's Gluon dialect, where the kernel picks its layouts and barriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

SIDE = gl.constexpr(64)
STAGES = gl.constexpr(3)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


def square_layout(swizzle_bytes, column_major):
    """For a 64 x 64 tile of 16-bit elements in shared memory."""
    if swizzle_bytes:
        return gl.NVMMASharedLayout(swizzle_bytes, 16, transposed=column_major)
    # The [row, column] step of each address bit, for unswizzled blocks of 8 x 8.
    steps = [[0, 1], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    steps += [[8 * down, 8 * across] for down, across in steps]
    return gl.SharedLinearLayout([step[::-1] if column_major else step for step in steps])


@gluon.jit
def _square(layout: gl.constexpr):
    rows = gl.arange(0, SIDE, gl.SliceLayout(1, layout))
    return rows[:, None] * SIDE + gl.arange(0, SIDE, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def laid_out_product(left, right, out, LAYOUT: gl.constexpr):
    """In any one layout, one operand is K-major and the other MN-major."""
    square = _square(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    left_tile = gl.allocate_shared_memory(gl.float16, [SIDE, SIDE], LAYOUT, gl.load(left + square))
    right_tile = gl.allocate_shared_memory(
        gl.float16, [SIDE, SIDE], LAYOUT, gl.load(right + square)
    )
    hopper.fence_async_shared()
    zeros = gl.zeros([SIDE, SIDE], gl.float32, SUMS)
    gl.store(out + _square(SUMS), hopper.warpgroup_mma(left_tile, right_tile, zeros))


@gluon.jit
def _fill_stages(source, tiles, filled, released, steps):
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(released.index(stage), (step // STAGES + 1) % 2)
        mbarrier.expect(filled.index(stage), source.block_type.nbytes)
        tma.async_copy_global_to_shared(
            source, [step * SIDE, 0], filled.index(stage), tiles.index(stage)
        )


@gluon.jit
def _use_stages(out, tiles, filled, released, steps):
    sums = gl.zeros([SIDE, SIDE], gl.float32, SUMS)
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES % 2)
        sums = hopper.warpgroup_mma(tiles.index(stage).permute([1, 0]), tiles.index(stage), sums)
        mbarrier.arrive(released.index(stage), count=1)
    gl.store(out + _square(SUMS), sums)


@gluon.jit
def specialized_gram(source, out, steps):
    """out = source^T @ source. One warp loads tiles for a warpgroup, around a ring of stages."""
    tiles = gl.allocate_shared_memory(gl.float16, [STAGES, SIDE, SIDE], source.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    released = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(released.index(stage), count=1)
    gl.warp_specialize(
        [
            (_use_stages, (out, tiles, filled, released, steps)),
            (_fill_stages, (source, tiles, filled, released, steps)),
        ],
        [1],
        [40],
    )

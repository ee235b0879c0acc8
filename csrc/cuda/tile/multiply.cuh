// Products of tiles on the tensor cores.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/register_tile.cuh"

namespace attnhead::cuda {

enum class Side { kLeft, kRight };

// A shared tile, or its transpose, as one side of a product.
template <typename Tile, bool Transposed>
struct SharedOperand {
  using Element = typename Tile::Element;
  static constexpr int kRows = Transposed ? Tile::kColumns : Tile::kRows;

  const Tile& tile;
  // Registers can hold about half of the operands' addresses across a main loop, and not all.
  const unsigned thread = Transposed ? ptx::fresh_thread_index() : threadIdx.x;

  // The 16 x 16 block at `depth` and at `corner + step` of the other, outer dimension.
  template <Side S>
  __device__ __forceinline__ ptx::Quad load(int corner, int step, int depth) const {
    // mma wants a left operand's four matrices outer dimension first, and a right's depth first.
    const unsigned line = thread % 8, first = thread & 8, second = thread / 2 & 8;
    const unsigned outer = corner + (S == Side::kLeft ? first : second);
    const unsigned inner = S == Side::kLeft ? second : first;
    constexpr bool kDepthRunsAlongRows = (S == Side::kLeft) != Transposed;
    const unsigned offset = kDepthRunsAlongRows
                                ? Tile::moved(Tile::offset(outer + line, inner), step, depth)
                                : Tile::moved(Tile::offset(inner + line, outer), depth, step);
    return ptx::load_matrices<!kDepthRunsAlongRows>(ptx::shared_address(&tile) + offset);
  }
};

template <bool Transposed = false, typename Tile>
__device__ __forceinline__ SharedOperand<Tile, Transposed> operand(const Tile& tile) {
  return {tile};
}

template <typename Tile>
__device__ __forceinline__ SharedOperand<Tile, true> transposed(const Tile& tile) {
  return {tile};
}

// One product's sums as the left operand of the next, without leaving the registers.
template <typename T, typename Tile>
struct RoundedOperand {
  static_assert(Tile::kWholeRowsInWarp);

  const Tile& tile;

  template <Side S>
  __device__ __forceinline__ ptx::Quad load(int, int step, int depth) const {
    static_assert(S == Side::kLeft);
    ptx::Quad block;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float* pair = &tile.values[step / 8 + part % 2][depth / 4 + part / 2 * 2];
      block.part[part] = ptx::pack_pair<T>(pair[0], pair[1]);
    }
    return block;
  }
};

template <typename T, typename Tile>
__device__ __forceinline__ RoundedOperand<T, Tile> rounded(const Tile& tile) {
  return {tile};
}

// sums += left @ right. Each sum takes the depth in order, whatever the tiles' sizes.
template <typename Sums, typename Left, typename Right>
__device__ __forceinline__ void multiply_onto(Sums& sums, Left left, Right right) {
  constexpr int kBlocksDown = Sums::kWarpRows / 16;
#pragma unroll
  for (int depth = 0; depth < Right::kRows; depth += 16) {
    ptx::Quad a[kBlocksDown];
#pragma unroll
    for (int m = 0; m < kBlocksDown; ++m) {
      a[m] = left.template load<Side::kLeft>(Sums::warp_row(), 16 * m, depth);
    }
#pragma unroll
    for (int n = 0; n < Sums::kWarpColumns / 16; ++n) {
      const ptx::Quad b = right.template load<Side::kRight>(Sums::warp_column(), 16 * n, depth);
#pragma unroll
      for (int m = 0; m < kBlocksDown; ++m) {
        float *upper = &sums.values[2 * m][4 * n], *lower = &sums.values[2 * m + 1][4 * n];
        ptx::mma<typename Right::Element>(upper, lower, a[m], b.part);
        ptx::mma<typename Right::Element>(upper + 2, lower + 2, a[m], b.part + 2);
      }
    }
  }
}

}  // namespace attnhead::cuda

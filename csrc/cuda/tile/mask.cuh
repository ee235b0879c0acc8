// Applying a mask in global memory to a tile of scores in registers.
#pragma once

#include "common/score.h"
#include "cuda/tile/register_tile.cuh"

namespace attnhead::cuda {

// A warp's room for 8 rows of 64 bytes. A dense mask comes in 16 bytes a lane, and leaves here in
// the pairs that a RegisterTile wants.
struct alignas(128) MaskStage {
  static constexpr int kRowBytes = 64;

  char bytes[8 * kRowBytes];

  // The swizzle avoids bank conflicts for pieces of every size.
  template <typename Piece>
  __device__ Piece& at(unsigned row, unsigned byte) {
    return *reinterpret_cast<Piece*>(bytes + row * kRowBytes + (byte ^ 16 * (row & 2 | row / 4)));
  }
};

template <typename Mask>
struct alignas(2 * sizeof(Mask)) MaskPair {
  Mask first, second;
};

template <typename Mask>
__device__ __forceinline__ void mask_score(float& score, Mask value) {
  score = apply_mask(score, widen(value), std::is_same_v<Mask, uint8_t>);
}

template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_by_chunk(Tile& scores, const Matrix& mask, MaskStage& stage) {
  constexpr int kSize = sizeof(Mask), kBytes = Tile::kWarpColumns * kSize;
  constexpr int kSpans = ceil_div(kBytes, MaskStage::kRowBytes);
  constexpr int kSpanValues = Tile::kThreadColumns / kSpans;
  const unsigned row = Tile::lane_row(), quarter = Tile::lane_column() / 2;

  uint4 chunks[Tile::kThreadRows][kSpans] = {};
#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    const int down = row + Tile::row_step(i);
    const char* start = in_global_memory(mask.data + down * mask.row_stride + 16 * quarter);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (down >= mask.rows || 16 * quarter >= kBytes) continue;
      chunks[i][span] = *reinterpret_cast<const uint4*>(start + span * MaskStage::kRowBytes);
    }
  }
  scores.for_each([&](float& score, int i, int j) {
    if (j % kSpanValues == 0) {
      __syncwarp();
      stage.at<uint4>(row, 16 * quarter) = chunks[i][j / kSpanValues];
      __syncwarp();
    }
    if (j % 2) return;
    const unsigned column = 2 * quarter + Tile::column_step(j % kSpanValues);
    const auto pair = stage.at<MaskPair<Mask>>(row, column * kSize);
    mask_score(score, pair.first);
    mask_score(scores.values[i][j + 1], pair.second);
  });
}

template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_by_element(Tile& scores, const Matrix& mask) {
  const Matrix own = mask.block({Tile::lane_row(), mask.rows}, {Tile::lane_column(), mask.columns});
  scores.for_each([&](float& score, int i, int j) {
    const int row = Tile::row_step(i), column = Tile::column_step(j);
    mask_score(score, row < own.rows && column < own.columns ? own.at<Mask>(row, column) : Mask{});
  });
}

// `mask` starts at this warp's first score, and runs to the last query and key.
template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_tile(Tile& scores, const Matrix& mask, MaskStage& stage) {
  if (has_aligned_rows(mask, sizeof(Mask)) && mask.columns >= Tile::kWarpColumns) {
    mask_by_chunk<Mask>(scores, mask, stage);
  } else {
    mask_by_element<Mask>(scores, mask);
  }
}

}  // namespace attnhead::cuda

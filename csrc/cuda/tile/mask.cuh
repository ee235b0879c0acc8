// Applying a mask in global memory to a tile of scores in registers.
#pragma once

#include "common/score.h"
#include "common/sparse_mask.h"
#include "cuda/tile/warp_stage.cuh"

namespace attnhead::cuda {

template <typename Mask>
struct alignas(2 * sizeof(Mask)) MaskPair {
  Mask first, second;
};

template <typename Mask>
__device__ __forceinline__ void mask_score(float& score, Mask value) {
  score = apply_mask(score, widen(value), std::is_same_v<Mask, uint8_t>);
}

// Applies one span of a row's keys, which lies in the stage. Call it for each of their values.
template <typename Mask, int SpanValues, typename Tile>
__device__ __forceinline__ void mask_from_stage(Tile& scores, int i, int j, WarpStage& stage,
                                                unsigned lane) {
  if (j % 2) return;
  const unsigned column = lane % 4 * 2 + Tile::column_step(j % SpanValues);
  const auto pair = stage.at<MaskPair<Mask>>(lane / 4, column * sizeof(Mask));
  mask_score(scores.values[i][j], pair.first);
  mask_score(scores.values[i][j + 1], pair.second);
}

// A span is as many of a row's keys as fit the stage.
template <typename Mask, typename Tile>
constexpr int kSpansOf = ceil_div<int>(Tile::kWarpColumns * sizeof(Mask), WarpStage::kRowBytes);

template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_by_chunk(Tile& scores, const Matrix& mask, WarpStage& stage) {
  constexpr int kBytes = Tile::kWarpColumns * sizeof(Mask), kSpans = kSpansOf<Mask, Tile>;
  constexpr int kSpanValues = Tile::kThreadColumns / kSpans;
  constexpr int kInFlight = smaller(Tile::kThreadRows * kSpans, 4);  // more would spill
  const unsigned lane = ptx::fresh_thread_index() % kWarpSize, row = lane / 4, quarter = lane % 4;

  uint4 chunks[kInFlight];
  const auto load_from = [&](int first_piece) {
#pragma unroll
    for (int piece = first_piece; piece < first_piece + kInFlight; ++piece) {
      const int down = row + Tile::row_step(piece / kSpans);
      const char* start = in_global_memory(mask.data + down * mask.row_stride + 16 * quarter);
      chunks[piece % kInFlight] = {};
      if (down >= mask.rows || 16 * quarter >= kBytes) continue;
      chunks[piece % kInFlight] =
          *reinterpret_cast<const uint4*>(start + piece % kSpans * WarpStage::kRowBytes);
    }
  };
  scores.for_each([&](float, int i, int j) {
    if (j % kSpanValues == 0) {
      const int piece = i * kSpans + j / kSpanValues;
      if (piece % kInFlight == 0) load_from(piece);
      __syncwarp();
      stage.at<uint4>(row, 16 * quarter) = chunks[piece % kInFlight];
      __syncwarp();
    }
    mask_from_stage<Mask, kSpanValues>(scores, i, j, stage, lane);
  });
}

// For any strides and alignment, and for the last keys.
template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_by_element(Tile& scores, const Matrix& mask,
                                                WarpStage& stage) {
  constexpr int kSpanValues = Tile::kThreadColumns / kSpansOf<Mask, Tile>;
  unsigned lane = 0;
  scores.for_each([&](float, int i, int j) {
    if (j % kSpanValues == 0) {
      // Read anew, so that the spans' addresses do not all take registers at once.
      lane = ptx::fresh_thread_index() % kWarpSize;
      const unsigned row = lane / 4;
      const int query = Tile::row_step(i) + row, key = Tile::column_step(j) + lane % 4;
      const int keys_left = query < mask.rows ? mask.columns - key : 0;
      char* address = mask.address(query, key);
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4 * kSpanValues; step += 4, address += 4 * mask.column_stride) {
        stage.at<Mask>(row, (lane % 4 + step) * sizeof(Mask)) =
            step < keys_left ? *reinterpret_cast<Mask*>(in_global_memory(address)) : Mask{};
      }
      __syncwarp();
    }
    mask_from_stage<Mask, kSpanValues>(scores, i, j, stage, lane);
  });
}

// `mask` starts at this warp's first score, and runs to the last query and key.
template <typename Mask, typename Tile>
__device__ __forceinline__ void mask_tile(Tile& scores, const Matrix& mask, WarpStage& stage) {
  if (has_aligned_rows(mask, sizeof(Mask)) && mask.columns >= Tile::kWarpColumns) {
    mask_by_chunk<Mask>(scores, mask, stage);
  } else {
    mask_by_element<Mask>(scores, mask, stage);
  }
}

// For a key mask. Past the mask's end this reads its last key.
__device__ __forceinline__ bool key_is_shown(const Matrix& mask, int key) {
  return mask.at<uint8_t>(0, smaller(key, mask.columns - 1));
}

// Each lane reads every 32nd of its warp's keys, and hands those bits to the lanes that need them.
template <typename Tile>
__device__ __forceinline__ void key_mask_tile(Tile& scores, const Matrix& mask, int key) {
  const unsigned thread = ptx::fresh_thread_index(), lane = thread % kWarpSize;
  const int first = key + Tile::warp_column(thread / kWarpSize) + lane;
  unsigned own = 0;
#pragma unroll
  for (int across = 0; across < Tile::kWarpColumns; across += kWarpSize) {
    own |= key_is_shown(mask, first + across) << across / kWarpSize;
  }
  constexpr int kSpanValues = smaller(Tile::kWarpColumns, kWarpSize) / Tile::kLanesPerRow;
#pragma unroll
  for (int j = 0; j < kSpanValues; ++j) {
    const unsigned shown = __shfl_sync(kAllLanes, own, lane % 4 * 2 + Tile::column_step(j));
    scores.for_each([=](float& score, int, int column) {
      if (column % kSpanValues == j) score = hide_unless(shown >> column / kSpanValues & 1, score);
    });
  }
}

// The tile starts at `query`, and at a `key` that is a multiple of its width.
template <typename Tile>
__device__ __forceinline__ void sparse_mask_tile(Tile& scores, const Problem& p,
                                                 const Matrix& cells, int query, int key) {
  constexpr int kSpanValues = smaller(Tile::kWarpColumns, kCellKeys) / Tile::kLanesPerRow;
  unsigned shown = 0;
  scores.for_each([&](float& score, int i, int j) {
    if (j % kSpanValues == 0) {
      const auto corner = Tile::fresh_corner();
      const unsigned first = key + corner.column + Tile::column_step(j);
      shown = shown_in_cell(p, cells, query + corner.row + Tile::row_step(i), first) >>
              first % kCellKeys;
    }
    score = hide_unless(shown >> Tile::column_step(j % kSpanValues) & 1, score);
  });
}

}  // namespace attnhead::cuda

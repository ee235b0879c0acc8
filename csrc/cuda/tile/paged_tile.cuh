// Loading a tile of K or V from pages.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/reduce.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace attnhead::cuda {

// The int8 elements that become one chunk of T.
template <typename T>
struct alignas(kChunk<T>) Integers {
  unsigned words[kChunk<T> / 4];

  __device__ __forceinline__ uint4 scaled(float scale) const {
    const auto at = [&](int i) { return int8_t(words[i / 4] >> i % 4 * 8) * scale; };
    const auto word = [&](int i) {
      if constexpr (kIsFloat32<T>) {
        return __float_as_uint(at(i));
      } else {
        return ptx::pack_pair<T>(at(2 * i), at(2 * i + 1));
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

// Starts loading the tile at `key`, with zeros past its edges. A warp takes one run of tokens, so
// it looks up one page. int8 cannot be copied as it is, and passes through registers to be scaled.
template <int Threads, typename Tile>
__device__ __forceinline__ void start_load(Tile& tile, const KvPages& all, int key) {
  using T = typename Tile::Element;
  constexpr int kChunksPerRow = Tile::kColumns / kChunk<T>,
                kRowsPerPass = kWarpSize / kChunksPerRow;
  constexpr int kPasses = kPageStep / kRowsPerPass, kPassesInFlight = 4;
  static_assert(Tile::kRows == kPageStep * Threads / kWarpSize && kPasses % kPassesInFlight == 0);
  const unsigned thread = ptx::fresh_thread_index(), lane = thread % kWarpSize;
  const int first = thread / kWarpSize * kPageStep, column = lane % kChunksPerRow * kChunk<T>;
  const KvRun run = all.run({key + first, key + first + kPageStep});
  const int rows = column < run.tokens.columns ? run.tokens.rows : 0;
  const auto row_of = [&](int pass) -> int { return pass * kRowsPerPass + lane / kChunksPerRow; };
  const auto offset_of = [&](int pass) { return Tile::offset(first + row_of(pass), column); };

  if (!run.scales.present()) {
#pragma unroll kPassesInFlight
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_async(ptx::shared_address(&tile) + offset_of(pass),
                      run.tokens.address(row_of(pass), column), row_of(pass) < rows);
    }
    return;
  }
  const float scale = int(lane) < run.tokens.rows ? run.scales.at<float>(lane, 0) : 0;
  ATTNHEAD_ROLLED
  for (int pass = 0; pass < kPasses; pass += kPassesInFlight) {
    Integers<T> loaded[kPassesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPassesInFlight; ++i) {
      if (row_of(pass + i) < rows) loaded[i] = run.tokens.at<Integers<T>>(row_of(pass + i), column);
    }
#pragma unroll
    for (int i = 0; i < kPassesInFlight; ++i) {
      const float own = __shfl_sync(kAllLanes, scale, row_of(pass + i));
      tile.template at<uint4>(offset_of(pass + i)) = loaded[i].scaled(own);
    }
  }
}

template <int Threads, typename Tile>
__device__ __forceinline__ void start_load(Tile& tile, const KvRows& all, int key) {
  start_load<Threads>(tile, all.find(key));
}

}  // namespace attnhead::cuda

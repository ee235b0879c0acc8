// Where the loader gets its tiles from.
#pragma once

#include "common/kv_rows.h"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/sm90/products.cuh"
#include "cuda/sm90/ring.cuh"

namespace attnhead::cuda::sm90 {

// A tensor as [batches, heads, rows, columns], read in boxes of one panel.
struct TileSource {
  CUtensorMap map;
  bool has_heads, has_batches;  // a broadcast dimension has one entry in the map

  TileSource(const Tensor& tensor, int tile_rows);
  // For `load_keys` and `load_values`. Of pages, a box has one run of kPageStep tokens.
  static TileSource of_cache(const KvTensor& kv, int tile_rows);

  // Starts loading `tile` from row `first` of `rows`. Past the tensor's edges the tile gets zeros.
  // Returns the bytes that `done` must expect.
  template <typename Tile>
  __device__ __forceinline__ unsigned load(Tile& tile, const Rows& rows, int first,
                                           ptx::Mbarrier& done) const {
    load_boxes(tile, 0, rows.batch, rows.head, rows.range.begin + first, done);
    return sizeof tile;
  }

  // The same with zeros past the sequence's end too. What follows it in a cache or a packed tensor
  // may be NaN, which a weight of zero would not remove. TMA cannot stop there, so the warp copies
  // such a tile itself, and the caller must `finish_copies`.
  template <typename Tile>
  __device__ __forceinline__ unsigned load_clean(Tile& tile, const Tensor& tensor, const Rows& rows,
                                                 int first, ptx::Mbarrier& done) const {
    if (first + Tile::kRows <= rows.range.size() || rows.range.end == tensor.rows) {
      return load(tile, rows, first, done);
    }
    copy_rows(tile, {0, Tile::kRows}, rows.in(tensor).slice_rows({first, rows.range.size()}));
    return 0;
  }

  // `load` and `load_clean`, for K and V that may lie in pages.

  template <typename Tile>
  __device__ __forceinline__ unsigned load_keys(Tile& tile, const KvTensor& k, const Rows& rows,
                                                int first, ptx::Mbarrier& done) const {
    if (!k.pages.table.present()) return load(tile, rows, first, done);
    return load_pages(tile, k.pages, rows, first, done);
  }

  template <typename Tile>
  __device__ __forceinline__ unsigned load_values(Tile& tile, const KvTensor& v, const Rows& rows,
                                                  int first, ptx::Mbarrier& done) const {
    if (!v.pages.table.present()) return load_clean(tile, v, rows, first, done);
    if (first + Tile::kRows <= rows.range.size())
      return load_pages(tile, v.pages, rows, first, done);
    ATTNHEAD_ROLLED
    for (int row = 0; row < Tile::kRows; row += kPageStep) {
      const KvRun run = KvPages(v, rows).run({first + row, first + row + kPageStep});
      copy_rows(tile, {row, row + kPageStep}, run.tokens);
    }
    return 0;
  }

 private:
  // One box for each panel, to the tile's rows from `target_row` on.
  template <typename Tile>
  __device__ __forceinline__ void load_boxes(Tile& tile, int target_row, int batch, int head,
                                             int row, ptx::Mbarrier& done) const {
    if (!is_first_lane()) return;
    const unsigned target = ptx::shared_address(&tile) + target_row * Tile::kRowBytes;
#pragma unroll
    for (int panel = 0; panel < Tile::kColumns / 64; ++panel) {
      ptx::load_box(target + panel * Tile::kPanelBytes, map, 64 * panel, row, has_heads ? head : 0,
                    has_batches ? batch : 0, done);
    }
  }

  // Each lane looks up one run's page, so the warp waits for the table once. Runs past the last
  // key repeat its run.
  template <typename Tile>
  __device__ __forceinline__ unsigned load_pages(Tile& tile, const Pages& pages, const Rows& rows,
                                                 int first, ptx::Mbarrier& done) const {
    static_assert(Tile::kRows <= kWarpSize * kPageStep && kPageStep % 8 == 0, "whole swizzles");
    const int own = first + ptx::fresh_thread_index() % kWarpSize * kPageStep;
    unsigned entry = smaller(own, smaller(first + Tile::kRows, rows.range.size()) - 1) & -kPageStep;
    const int slot = rows.range.begin + take_digit(entry, pages.size);
    const int page =
        clamp(pages.table.matrix(rows.batch, rows.head).integer(entry), 0, pages.count - 1);
    ATTNHEAD_ROLLED
    for (int run = 0; run < Tile::kRows / kPageStep; ++run) {
      load_boxes(tile, run * kPageStep, __shfl_sync(kAllLanes, page, run), rows.head,
                 __shfl_sync(kAllLanes, slot, run), done);
    }
    return sizeof tile;
  }

  // The warp copies `source` to these rows of the tile, with zeros past its edges.
  template <typename Tile>
  __device__ __forceinline__ static void copy_rows(Tile& tile, Range target, const Matrix& source) {
    constexpr int kWidth = kChunk<typename Tile::Element>, kChunksPerRow = Tile::kColumns / kWidth;
    constexpr int kRowsPerPass = kWarpSize / kChunksPerRow;
    const unsigned lane = ptx::fresh_thread_index() % kWarpSize;
    const int column = lane % kChunksPerRow * kWidth;
    const int count = column < source.columns ? source.rows : 0;
    const char* start = source.address(0, column);
    ATTNHEAD_ROLLED
    for (int row = lane / kChunksPerRow; row < target.size(); row += kRowsPerPass) {
      ptx::copy_async(ptx::shared_address(&tile) + Tile::offset(target.begin + row, column),
                      start + row * source.row_stride, row < count);
    }
  }
};

// Before the warp publishes what it has copied itself.
__device__ __forceinline__ void finish_copies() {
  ptx::wait_for_copies();
  ptx::fence_for_async_use();
}

}  // namespace attnhead::cuda::sm90

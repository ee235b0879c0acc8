// A number for each cell of a mask, which tells the fused kernels where they can skip the products,
// and where they need not read the mask. It is made once for all the heads that share the mask.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace attnhead {

constexpr int kCellQueries = 64, kCellKeys = 32;

// A cell's two lowest bits are the union of its elements' effects.
constexpr unsigned kShows = 1;    // it is neither False nor -inf
constexpr unsigned kChanges = 2;  // it is neither True nor 0
constexpr unsigned kEffects = kShows | kChanges;
// The others are its run: so many of the next cells are known to have the same effects, and a walk
// can jump over them. Runs go the way that the kernel walks, or along the keys if there is only one
// row of cells. The CPU leaves them at 0.
constexpr int kRunShift = 2;

// The values of a mask, read as numbers, that lack each effect.
struct MaskValues {
  float hiding, neutral;

  ATTNHEAD_INLINE explicit MaskValues(DType dtype)
      : hiding(dtype == DType::kBool ? 0 : -INFINITY), neutral(dtype == DType::kBool ? 1 : 0) {}
};

struct MaskSummary {
  Matrix cells;  // of the first head; absent without a mask
  int64_t head_stride;
  int heads;

  // In these methods the ranges start inside the mask, and may hang over its ends.
  ATTNHEAD_INLINE unsigned effects(Range queries, Range keys) const {
    if (!cells.present()) return kShows;
    unsigned found = 0;
    for_each_cell(queries, keys, [&](unsigned cell, int, int) { found |= cell; });
    return found & kEffects;
  }

  ATTNHEAD_INLINE bool shows(Range queries, Range keys) const {
    return effects(queries, keys) & kShows;
  }
  ATTNHEAD_INLINE bool changes(Range queries, Range keys) const {
    return effects(queries, keys) & kChanges;
  }

  // Where the hidden stretch that has this tile ends, as a key, or with `Down` as a query. It is 0
  // if the tile shows anything.
  template <bool Down>
  ATTNHEAD_INLINE int hidden_until(Range queries, Range keys) const {
    if (!cells.present()) return 0;
    constexpr int kCellSize = Down ? kCellQueries : kCellKeys;
    const bool repeats = (Down ? cells.row_stride : cells.column_stride) == 0;
    int end = kMaxLength / kCellSize;
    for_each_cell(queries, keys, [&](unsigned cell, int row, int column) {
      if (!repeats) end = smaller(end, end_of_run(cell, Down ? row : column));
      if (cell & kShows) end = 0;
    });
    return end * kCellSize;
  }

  // For one row of cells: keys that the mask shows and does not change. Padding at either end
  // leaves one such run, after at most a run of hidden cells and a cell that is partly hidden.
  ATTNHEAD_INLINE Range first_unmasked_keys() const {
    ATTNHEAD_ROLLED
    for (int runs = 0, column = 0; runs < 3 && column < cells.columns; ++runs) {
      const unsigned cell = cells.at<unsigned>(0, column);
      const int end = end_of_run(cell, column);
      if ((cell & kEffects) == kShows) {
        return {column * kCellKeys, end < cells.columns ? end * kCellKeys : 2 * kMaxLength};
      }
      column = end;
    }
    return {0, 0};
  }

 private:
  ATTNHEAD_INLINE static int end_of_run(unsigned cell, int index) {
    return index + 1 + (cell >> kRunShift);
  }

  template <typename Visit>
  ATTNHEAD_INLINE void for_each_cell(Range queries, Range keys, Visit visit) const {
    const Range down = queries.in_tiles_of(kCellQueries), across = keys.in_tiles_of(kCellKeys);
    const int last_row = smaller(down.end, cells.rows);
    const int last_column = smaller(across.end, cells.columns);
    ATTNHEAD_ROLLED
    for (int head = 0; head < heads; ++head) {
      ATTNHEAD_ROLLED
      for (int row = down.begin; row < last_row; ++row) {
        ATTNHEAD_ROLLED
        for (int column = across.begin; column < last_column; ++column) {
          char* const cell = in_global_memory(cells.address(row, column) + head * head_stride);
          visit(*reinterpret_cast<unsigned*>(cell), row, column);
        }
      }
    }
  }
};

}  // namespace attnhead

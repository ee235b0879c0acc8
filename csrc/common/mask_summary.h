// One byte for each cell of a mask, which tells the fused kernels where they can skip the products,
// and where they need not read the mask. It is made once for all the heads that share the mask.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace attnhead {

constexpr int kCellQueries = 64, kCellKeys = 32;

// A cell's byte is the union of its elements' effects.
constexpr unsigned kShows = 1;    // it is neither False nor -inf
constexpr unsigned kChanges = 2;  // it is neither True nor 0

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

  // The ranges start inside the mask, and may hang over its ends.
  ATTNHEAD_INLINE unsigned effects(Range queries, Range keys) const {
    if (!cells.present()) return kShows;
    const Range down = queries.in_tiles_of(kCellQueries), across = keys.in_tiles_of(kCellKeys);
    const int last_row = smaller(down.end, cells.rows);
    const int last_column = smaller(across.end, cells.columns);
    unsigned found = 0;
    ATTNHEAD_ROLLED
    for (int head = 0; head < heads; ++head) {
      ATTNHEAD_ROLLED
      for (int row = down.begin; row < last_row; ++row) {
        ATTNHEAD_ROLLED
        for (int column = across.begin; column < last_column; ++column) {
          found |= *in_global_memory(cells.address(row, column) + head * head_stride);
        }
      }
    }
    return found;
  }

  ATTNHEAD_INLINE bool shows(Range queries, Range keys) const {
    return effects(queries, keys) & kShows;
  }
  ATTNHEAD_INLINE bool changes(Range queries, Range keys) const {
    return effects(queries, keys) & kChanges;
  }
};

}  // namespace attnhead

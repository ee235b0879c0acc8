// A boolean mask that keeps bits only for the cells that are partly visible.
#pragma once

#include "common/mask_summary.h"
#include "common/params.h"

namespace attnhead {

static_assert(kCellKeys == 32, "a query's keys in one cell are one word");

// Problem::mask then has an entry for each cell, which names a row of Problem::mask_bits.
ATTNHEAD_INLINE bool has_sparse_mask(const Problem& p) { return p.mask.dtype == DType::kInt32; }

// Of a cell with this entry. All hidden cells have entry 0, and all shown ones entry 1.
ATTNHEAD_INLINE unsigned effects_of_entry(int entry) {
  return (entry != 0) * kShows | (entry != 1) * kChanges;
}

// Bit i says whether the query sees key i of the cell that has `key`. `cells` is that of its head.
// Past the mask's ends, or for an entry that names no row, this reads some other cell's.
ATTNHEAD_INLINE uint32_t shown_in_cell(const Problem& p, const Matrix& cells, unsigned query,
                                       unsigned key) {
  const int row = smaller(query / kCellQueries, cells.rows - 1);
  const int column = smaller(key / kCellKeys, cells.columns - 1);
  const int entry = larger(smaller(cells.at<int32_t>(row, column), p.mask_bits.rows - 1), 0);
  const auto* words = reinterpret_cast<const uint32_t*>(in_global_memory(p.mask_bits.data));
  return words[int64_t{entry} * kCellQueries + query % kCellQueries];
}

}  // namespace attnhead

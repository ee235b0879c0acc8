// Makes a mask's summary. See common/mask_summary.h.
#pragma once

#include "cpu/simd/elements.h"

namespace attnhead::cpu {
namespace {

// A task is one strip of cells, which it reads in the order of memory. A cell is left alone once it
// is known to have both effects, so a dense bias is hardly read.
template <typename A>
class SummaryWorker {
 public:
  static int64_t tasks(const MaskSummaryParams& p) {
    return p.summary.batches * p.summary.heads * strips(p);
  }

  explicit SummaryWorker(const MaskSummaryParams& params) : p_(params) {}

  void run(int64_t task) const {
    const int strip = take_digit(task, strips(p_));
    const int head = take_digit(task, p_.summary.heads);
    Matrix mask = p_.mask.matrix(task, head), cells = p_.summary.matrix(task, head);
    int height = kCellQueries, width = kCellKeys;
    if (is_column_major(mask)) {
      mask = mask.transposed(), cells = cells.transposed();
      std::swap(height, width);
    }
    if (mask.dtype == DType::kInt32) {  // a sparse mask's entries
      for (int cell = 0; cell < cells.columns; ++cell) {
        cells.at<unsigned>(strip, cell) = effects_of_entry(mask.at<int32_t>(strip, cell));
      }
      return;
    }
    with_format<A>(mask.dtype, [&](auto format) {
      summarize<decltype(format)>(mask.slice_rows(tile_at(strip, height, mask.rows)), width,
                                  cells.slice_rows({strip, strip + 1}));
    });
  }

 private:
  static constexpr int kRowsAtOnce = 8;

  static int strips(const MaskSummaryParams& p) {
    return is_column_major(p.mask) ? p.summary.columns : p.summary.rows;
  }

  template <typename Format>
  __attribute__((flatten)) static void summarize(const Matrix strip, int width,
                                                 const Matrix cells) {
    for (const Range rows : Tiles{{0, strip.rows}, kRowsAtOnce}) {
      for (int cell = 0; cell < cells.columns; ++cell) {
        unsigned& found = cells.at<unsigned>(0, cell);
        if (rows.begin == 0) found = 0;
        if (found == kEffects) continue;
        found |= effects<Format>(strip.block(rows, tile_at(cell, width, strip.columns)));
      }
    }
  }

  template <typename Format>
  static unsigned effects(const Matrix& part) {
    const MaskValues plain(part.dtype);
    Integers<A> shows{}, changes{};
    for (int column = 0; column < part.columns; column += kLanes<A>) {
      const Integers<A> inside = lane_indices<A>() < part.columns - column;
      for (int row = 0; row < part.rows; ++row) {
        const Vector<A> values =
            load<A, Format>({part.address(row, column), part.column_stride, part.columns - column});
        shows = values != A(plain.hiding) ? shows | inside : shows;
        changes = values != A(plain.neutral) ? changes | inside : changes;
      }
    }
    return any_lane<A>(shows) * kShows | any_lane<A>(changes) * kChanges;
  }

  const MaskSummaryParams& p_;
};

}  // namespace
}  // namespace attnhead::cpu

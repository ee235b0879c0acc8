// Copies between the caller's matrices and tiles.
#pragma once

#include "cpu/elements.h"
#include "cpu/tile.h"

namespace attnhead::cpu {
namespace {

// Such a matrix is moved in squares that are transposed in registers.
template <typename Format>
bool is_column_major(const Matrix& matrix) {
  constexpr int64_t kSize = sizeof(typename Format::Stored);
  return matrix.row_stride == kSize && matrix.column_stride != kSize && matrix.rows > 1;
}

template <typename A, typename Format>
void pack_as(const Matrix source, const Tile<A> tile, const A scale) {
  if (!is_column_major<Format>(source)) {
    return tile.for_each([=](Vector<A>& x, int row, int column) {
      x = scale *
          load<A, Format>(source.address(row, column), source.column_stride, tile.columns - column);
    });
  }
  for (int column = 0; column < tile.columns; column += kLanes<A>) {
    for (int row = 0; row < tile.rows; row += kLanes<A>) {
      Vector<A> square[kLanes<A>];
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        square[lane] = column + lane < tile.columns
                           ? scale * load<A, Format>(source.address(row, column + lane),
                                                     source.row_stride, tile.rows - row)
                           : Vector<A>{};
      }
      transpose<A>(square);
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        if (row + lane < tile.rows) tile.vector(row + lane, column) = square[lane];
      }
    }
  }
}

template <typename A, typename Format>
void unpack_as(const Tile<A> tile, const Matrix target, const A scale, const bool accumulate) {
  if (!is_column_major<Format>(target)) {
    return tile.for_each([=](Vector<A>& x, int row, int column) {
      store<A, Format>(scale * x, target.address(row, column), target.column_stride,
                       tile.columns - column, accumulate);
    });
  }
  for (int column = 0; column < tile.columns; column += kLanes<A>) {
    for (int row = 0; row < tile.rows; row += kLanes<A>) {
      Vector<A> square[kLanes<A>];
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        square[lane] = row + lane < tile.rows ? tile.vector(row + lane, column) : Vector<A>{};
      }
      transpose<A>(square);
      for (int lane = 0; lane < std::min(kLanes<A>, tile.columns - column); ++lane) {
        store<A, Format>(scale * square[lane], target.address(row, column + lane),
                         target.row_stride, tile.rows - row, accumulate);
      }
    }
  }
}

// Returns scale * source as a tile in `scratch`, with zeros in the padding lanes.
template <typename A>
Tile<A> pack(const Matrix& source, const Scratch<A>& scratch, A scale = 1) {
  const Tile<A> tile = scratch.tile(source.rows, source.columns);
  with_format<A>(source.dtype,
                 [&](auto format) { pack_as<A, decltype(format)>(source, tile, scale); });
  return tile;
}

// target = scale * tile, or += with `accumulate`.
template <typename A>
void unpack(Tile<A> tile, const Matrix& target, A scale = 1, bool accumulate = false) {
  with_format<A>(target.dtype, [&](auto format) {
    unpack_as<A, decltype(format)>(tile, target, scale, accumulate);
  });
}

// Applies a mask of the same shape as `scores`, if there is one.
template <typename A>
void mask_scores(Tile<A> scores, const Matrix& mask, const Scratch<A>& scratch) {
  if (!mask.present()) return;
  const Tile<A> values = pack(mask, scratch);
  const bool is_boolean = mask.dtype == DType::kBool;
  scores.for_each([=](Vector<A>& score, int row, int column) {
    score = apply_mask(score, values.vector(row, column), is_boolean);
  });
}

}  // namespace
}  // namespace attnhead::cpu

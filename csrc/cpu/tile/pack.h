// Copies between the caller's matrices and tiles.
#pragma once

#include "cpu/simd/elements.h"
#include "cpu/tile/tile.h"

namespace attnhead::cpu {
namespace {

// Calls move(register of the tile, the matrix's run for it) over a matrix of any strides.
template <typename A, int64_t Size, typename Move>
ATTNHEAD_INLINE void along_rows(const Matrix& matrix, const Tile<A> tile, Move move) {
  const int whole = matrix.column_stride == Size ? tile.columns / kLanes<A> * kLanes<A> : 0;
  for (int row = 0; row < tile.rows; ++row) {
    char* const start = matrix.address(row, 0);
#pragma GCC unroll 2
    for (int column = 0; column < whole; column += kLanes<A>) {
      move(tile.vector(row, column), Run{start + column * Size, Size, kLanes<A>});
    }
    for (int column = whole; column < tile.columns; column += kLanes<A>) {
      move(tile.vector(row, column),
           Run{matrix.address(row, column), matrix.column_stride, tile.columns - column});
    }
  }
}

// Covers the whole squares of a column-major matrix with move_square(row, column), which transposes
// in registers. What is left, or all of any other matrix, goes to `along_rows`.
template <typename A, int64_t Size, typename Move, typename MoveSquare>
ATTNHEAD_INLINE void cover(const Matrix& matrix, const Tile<A> tile, Move move,
                           MoveSquare move_square) {
  const bool column_major = matrix.row_stride == Size && matrix.column_stride != Size;
  const int rows = column_major ? tile.rows / kLanes<A> * kLanes<A> : 0;
  const int columns = tile.columns / kLanes<A> * kLanes<A>;
  for (int column = 0; column < columns; column += kLanes<A>) {
    for (int row = 0; row < rows; row += kLanes<A>) move_square(row, column);
  }
  const Range rest[2][2] = {{{0, rows}, {columns, tile.columns}},
                            {{rows, tile.rows}, {0, tile.columns}}};
  for (const auto& [down, across] : rest) {
    along_rows<A, Size>(matrix.block(down, across), tile.slice_rows(down).slice_columns(across),
                        move);
  }
}

// Calls merge(register of the tile, the source's values for it).
template <typename A, typename Format, typename Merge>
__attribute__((flatten, noinline)) void merge_into(const Matrix source, const Tile<A> tile,
                                                   const Merge merge) {
  constexpr int64_t kSize = sizeof(typename Format::Stored);
  const auto move = [=](Vector<A>& x, Run run) { merge(x, load<A, Format>(run)); };
  cover<A, kSize>(source, tile, move, [=](int row, int column) {
    Vector<A> square[kLanes<A>];
    unrolled<kLanes<A>>([&](int i) {
      square[i] = load<A, Format>({source.address(row, column + i), kSize, kLanes<A>});
    });
    transpose<A>(square);
    unrolled<kLanes<A>>([&](int i) { merge(tile.vector(row + i, column), square[i]); });
  });
}

template <typename A, typename Format>
__attribute__((flatten, noinline)) void unpack_as(const Tile<A> tile, const Matrix target,
                                                  const A scale, const bool accumulate) {
  constexpr int64_t kSize = sizeof(typename Format::Stored);
  const auto move = [=](Vector<A> x, Run run) {
    store<A, Format>(accumulate ? scale * x + load<A, Format>(run) : scale * x, run);
  };
  cover<A, kSize>(target, tile, move, [=](int row, int column) {
    Vector<A> square[kLanes<A>];
    unrolled<kLanes<A>>([&](int i) { square[i] = tile.vector(row + i, column); });
    transpose<A>(square);
    unrolled<kLanes<A>>(
        [&](int i) { move(square[i], {target.address(row, column + i), kSize, kLanes<A>}); });
  });
}

// tile = scale * source, with zeros in the padding lanes.
template <typename A>
Tile<A> pack(const Matrix& source, Tile<A> tile, A scale = 1) {
  with_format<A>(source.dtype, [&](auto format) {
    merge_into<A, decltype(format)>(source, tile,
                                    [=](Vector<A>& x, Vector<A> value) { x = scale * value; });
  });
  return tile;
}

template <typename A>
Tile<A> pack(const Matrix& source, const Scratch<A>& scratch, A scale = 1) {
  return pack(source, scratch.tile(source.rows, source.columns), scale);
}

// The caller's own memory as a tile, if it is dense, of type A, and has rows of whole aligned
// `Unit`s. Rows further apart are better packed: they would crowd into few of the cache's sets.
template <typename A, typename Unit>
std::optional<Tile<A>> in_place(const Matrix& matrix) {
  const bool dense = matrix.column_stride == sizeof(A) &&
                     matrix.row_stride == matrix.columns * matrix.column_stride;
  const bool aligned =
      (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride) % sizeof(Unit) == 0;
  const DType own_dtype = std::is_same_v<A, float> ? DType::kFloat32 : DType::kFloat64;
  if (!dense || !aligned || matrix.dtype != own_dtype) return std::nullopt;
  return Tile<A>{reinterpret_cast<A*>(matrix.data), matrix.columns, matrix.rows, matrix.columns};
}

// target = scale * tile, or += with `accumulate`.
template <typename A>
void unpack(Tile<A> tile, const Matrix& target, A scale = 1, bool accumulate = false) {
  with_format<A>(target.dtype, [&](auto format) {
    unpack_as<A, decltype(format)>(tile, target, scale, accumulate);
  });
}

}  // namespace
}  // namespace attnhead::cpu

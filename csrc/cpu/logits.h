// What the options do to a tile of scaled scores, whether its lanes are queries or keys.
#pragma once

#include "cpu/exp.h"
#include "cpu/pack.h"

namespace attnhead::cpu {
namespace {

// Caps `Count` registers, one above another. See cap_scores.
template <typename A, int Count>
ATTNHEAD_INLINE void cap_registers(Tile<A> scores, int row, int column, A cap, A twice_inverse,
                                   Tile<A> derivatives) {
  Vector<A> x[Count];
  unrolled<Count>([&](int i) { x[i] = scores.vector(row + i, column) * twice_inverse; });
  take_tanh_of_half<A>(x);
  unrolled<Count>([&](int i) { scores.vector(row + i, column) = x[i] * cap; });
  if (!derivatives.data) return;
  unrolled<Count>([&](int i) { derivatives.vector(row + i, column) = cap_derivative(x[i]); });
}

// score = cap * tanh(score / cap). If `derivatives` has memory, it gets those of the new scores.
template <typename A>
__attribute__((flatten, noinline)) void cap_scores(const Tile<A> scores, const A cap,
                                                   const Tile<A> derivatives = {}) {
  for (int column = 0; column < scores.columns; column += kLanes<A>) {
    int row = 0;
    for (; row + 4 <= scores.rows; row += 4) {
      cap_registers<A, 4>(scores, row, column, cap, 2 / cap, derivatives);
    }
    for (; row < scores.rows; ++row) {
      cap_registers<A, 1>(scores, row, column, cap, 2 / cap, derivatives);
    }
  }
}

// The distance is `first_distance` at the tile's corner. It grows along a row and falls down a
// column.
template <typename A>
__attribute__((flatten, noinline)) void add_alibi(const Tile<A> scores, const A slope,
                                                  const int first_distance) {
  scores.for_each([=](Vector<A>& score, int row, int column) {
    const Integers<A> distance = lane_indices<A>() + (first_distance + column - row);
    score += alibi_bias(broadcast(slope), __builtin_convertvector(distance, Vector<A>));
  });
}

// `mask` has the shape of `scores`.
template <typename A>
void mask_scores(Tile<A> scores, const Matrix& mask) {
  with_format<A>(mask.dtype, [&](auto format) {
    using Format = decltype(format);
    merge_into<A, Format>(mask, scores, [=](Vector<A>& score, Vector<A> value) {
      score = apply_mask(score, value, std::is_same_v<Format, Boolean<A>>);
    });
  });
}

// The same, for a mask with one value for each row of scores. `values` holds them in one row.
template <typename A>
void mask_rows(Tile<A> scores, Tile<A> values, bool is_boolean) {
  scores.for_each([=](Vector<A>& score, int row, int) {
    score = apply_mask(score, broadcast(values.data[row]), is_boolean);
  });
}

// -inf outside these lanes.
template <typename A>
ATTNHEAD_INLINE Vector<A> shown_in(Range lanes, Vector<A> scores) {
  const Integers<A> lane = lane_indices<A>();
  return hide_unless(lane < lanes.end, hide_unless(lane >= lanes.begin, scores));
}

// Sets one row of scores to -inf from `end` on, the padding lanes included.
template <typename A>
ATTNHEAD_INLINE void hide_from(int end, Tile<A> row) {
  for (int column = std::max(end, 0) / kLanes<A> * kLanes<A>; column < row.columns;
       column += kLanes<A>) {
    row.vector(0, column) = shown_in<A>({0, end - column}, row.vector(0, column));
  }
}

// Turns one row of logits into e^(logit - shift). Returns their sum, lane by lane.
template <typename A>
ATTNHEAD_INLINE Vector<A> exponentiate_row(Tile<A> row, A shift) {
  const auto nth = [&](int index) -> Vector<A>& { return row.vector(0, index * kLanes<A>); };
  return for_each_exp<A>(
      ceil_div(row.columns, kLanes<A>), [&](int index) { return nth(index) - shift; },
      [&](int index, Vector<A> weight) { nth(index) = weight; });
}

}  // namespace
}  // namespace attnhead::cpu

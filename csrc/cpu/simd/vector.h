// Arithmetic on one register of A (float or double), on top of what a file in cpu/isa defines.
#pragma once

#include "common/score.h"

namespace attnhead::cpu {
namespace {

template <typename A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <typename A>
using Vector = Simd<A, kLanes<A>>;

// A signed integer as wide as A, and a register of them.
template <typename A>
using Integer = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
template <typename A>
using Integers = Simd<Integer<A>, kLanes<A>>;

// Calls action(0) to action(Count - 1), unrolled, so that small arrays stay in registers.
template <int Count, typename Action>
ATTNHEAD_INLINE void unrolled(Action action) {
#pragma GCC unroll 16
  for (int index = 0; index < Count; ++index) action(index);
}

template <typename A>
ATTNHEAD_INLINE Vector<A> broadcast(A value) {
  return value - Vector<A>{};  // x - 0 is x for every x, so only the broadcast is left
}

// With no arithmetic, even unoptimized, since the bits may be two bfloat16.
template <typename A>
ATTNHEAD_INLINE Vector<A> broadcast_bits(const A* value) {
  Integer<A> bits;
  std::memcpy(&bits, value, sizeof bits);
  return (Vector<A>)(Integers<A>{} + bits);
}

template <typename A>
ATTNHEAD_INLINE Integers<A> lane_indices() {
  Integers<A> indices{};
  for (int lane = 0; lane < kLanes<A>; ++lane) indices[lane] = lane;
  return indices;
}

// Gives b if either is NaN. An instruction set may overload this with one that does the same.
template <typename V>
ATTNHEAD_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

template <typename A>
ATTNHEAD_INLINE A max_of_lanes(Vector<A> x) {
  A largest = x[0];
  for (int lane = 1; lane < kLanes<A>; ++lane) largest = maximum<A>(largest, x[lane]);
  return largest;
}

template <typename A>
ATTNHEAD_INLINE A sum_of_lanes(Vector<A> x) {
  A sum = x[0];
  for (int lane = 1; lane < kLanes<A>; ++lane) sum += x[lane];
  return sum;
}

template <typename A>
ATTNHEAD_INLINE bool any_lane(Integers<A> condition) {
  return any_bit((Longs)condition);
}

// Lanes of a and b, numbered in a row, picked by constants.
template <typename A, int... Picks>
ATTNHEAD_INLINE Vector<A> shuffle(Vector<A> a, Vector<A> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Picks...);
#else
  return __builtin_shuffle(a, b, Integers<A>{Picks...});
#endif
}

// In two rows of a square, swaps the off-diagonal blocks of side `Side`.
template <typename A, int Side, int... Lane>
ATTNHEAD_INLINE void swap_blocks(Vector<A>& upper, Vector<A>& lower,
                                 std::integer_sequence<int, Lane...>) {
  const Vector<A> a = upper, b = lower;
  upper = shuffle<A, (Lane & Side ? kLanes<A> + Lane - Side : Lane)...>(a, b);
  lower = shuffle<A, (Lane & Side ? kLanes<A> + Lane : Lane + Side)...>(a, b);
}

// Transposes a square of kLanes registers.
template <typename A, int Side = kLanes<A> / 2>
ATTNHEAD_INLINE void transpose(Vector<A>* rows) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<A>; ++row) {
    if (row & Side) continue;
    swap_blocks<A, Side>(rows[row], rows[row + Side], std::make_integer_sequence<int, kLanes<A>>{});
  }
  if constexpr (Side > 1) transpose<A, Side / 2>(rows);
}

// Lane i of the result joins all the lanes of rows[i]. The square is used up.
template <typename A, int Side = kLanes<A> / 2, typename Join>
ATTNHEAD_INLINE Vector<A> reduce_each(Vector<A>* rows, Join join) {
#pragma GCC unroll 16
  for (int row = 0; row < Side; ++row) {
    swap_blocks<A, Side>(rows[row], rows[row + Side], std::make_integer_sequence<int, kLanes<A>>{});
    rows[row] = join(rows[row], rows[row + Side]);
  }
  if constexpr (Side > 1) return reduce_each<A, Side / 2>(rows, join);
  return rows[0];
}

template <typename A>
ATTNHEAD_INLINE Vector<A> sum_each(Vector<A>* rows) {
  return reduce_each<A>(rows, [](Vector<A> a, Vector<A> b) { return a + b; });
}

}  // namespace
}  // namespace attnhead::cpu

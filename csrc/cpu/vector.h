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

template <typename A>
ATTNHEAD_INLINE Vector<A> broadcast(A value) {
  return value - Vector<A>{};  // x - 0 is x for every x, so only the broadcast is left
}

template <typename A>
ATTNHEAD_INLINE Integers<A> lane_indices() {
  Integers<A> indices{};
  for (int lane = 0; lane < kLanes<A>; ++lane) indices[lane] = lane;
  return indices;
}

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

// Coefficients of e^r for |r| <= ln(2) / 2, highest power first. For float they are a minimax fit
// with a relative error of 9.2e-8; for double, the Taylor series.
template <typename A>
struct ExpSeries;
template <>
struct ExpSeries<float> {
  static constexpr float kTerms[] = {0.0082903197f, 0.041897949f, 0.16667636f,
                                     0.49999151f,   0.99999970f,  1.0f};
};
template <>
struct ExpSeries<double> {
  static constexpr double kTerms[] = {
      1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320, 1. / 5040, 1. / 720,
      1. / 120,       1. / 24,       1. / 6,       1. / 2,      1.,         1.};
};

// e^x for x <= 0. Exactly 1 at 0, and 0 where the result would be subnormal. NaN stays NaN.
template <typename A>
ATTNHEAD_INLINE Vector<A> exp_nonpositive(Vector<A> x) {
  using Limits = std::numeric_limits<A>;
  using Bits = Simd<std::make_unsigned_t<Integer<A>>, kLanes<A>>;
  constexpr int kFractionBits = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  constexpr A kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;
  // x = n ln(2) + r. Adding this rounds to n, and leaves n + bias in the low bits.
  constexpr A kRounder = A(3) * (int64_t{1} << (kFractionBits - 1)) + kBias;

  const Vector<A> rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Vector<A> r = multiply_add(rounded - kRounder, broadcast(-kLn2), x);
  constexpr int kCount = sizeof(ExpSeries<A>::kTerms) / sizeof(A);
  Vector<A> series = broadcast(ExpSeries<A>::kTerms[0]);
#pragma GCC unroll 16
  for (int term = 1; term < kCount; ++term) {
    series = multiply_add(series, r, broadcast(ExpSeries<A>::kTerms[term]));
  }
  const Vector<A> two_to_the_n = (Vector<A>)((Bits)rounded << kFractionBits);
  return x < (2 - kBias) * kLn2 ? Vector<A>{} : series * two_to_the_n;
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

// Swaps the off-diagonal blocks of side `Side`, then those of half that side, down to single lanes.
template <typename A, int Side, int... Lane>
ATTNHEAD_INLINE void swap_blocks(Vector<A>* rows, std::integer_sequence<int, Lane...> lanes) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<A>; ++row) {
    if (row & Side) continue;
    const Vector<A> upper = rows[row], lower = rows[row + Side];
    rows[row] = shuffle<A, (Lane & Side ? kLanes<A> + Lane - Side : Lane)...>(upper, lower);
    rows[row + Side] = shuffle<A, (Lane & Side ? kLanes<A> + Lane : Lane + Side)...>(upper, lower);
  }
  if constexpr (Side > 1) swap_blocks<A, Side / 2>(rows, lanes);
}

// Transposes a square of kLanes registers.
template <typename A>
ATTNHEAD_INLINE void transpose(Vector<A>* rows) {
  swap_blocks<A, kLanes<A> / 2>(rows, std::make_integer_sequence<int, kLanes<A>>{});
}

}  // namespace
}  // namespace attnhead::cpu

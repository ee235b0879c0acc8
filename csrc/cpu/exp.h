// The exponential function on registers.
#pragma once

#include "cpu/vector.h"

namespace attnhead::cpu {
namespace {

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

// e^x in place, for x too small to overflow. Exactly 1 at 0, and 0 below the normal range. NaN
// stays NaN. Each step is taken for all registers in turn, because one chain alone leaves the
// processor idle.
template <typename A, int Count>
ATTNHEAD_INLINE void exponentiate(Vector<A> (&x)[Count]) {
  using Limits = std::numeric_limits<A>;
  using Bits = Simd<std::make_unsigned_t<Integer<A>>, kLanes<A>>;
  constexpr int kFractionBits = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  constexpr A kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;
  // x = n ln(2) + r. Adding this rounds to n, and leaves n + bias in the low bits.
  constexpr A kRounder = A(3) * (int64_t{1} << (kFractionBits - 1)) + kBias;

  Vector<A> rounded[Count], r[Count];
  unrolled<Count>([&](int i) {
    r[i] = maximum(broadcast(-kBias * kLn2), x[i]);  // at n = -bias, the bits of 2^n are all zero
    rounded[i] = multiply_add(r[i], broadcast(kLog2E), broadcast(kRounder));
    r[i] = multiply_add(rounded[i] - kRounder, broadcast(-kLn2), r[i]);
    x[i] = broadcast(ExpSeries<A>::kTerms[0]);
  });
  unrolled<sizeof(ExpSeries<A>::kTerms) / sizeof(A) - 1>([&](int term) {
    const Vector<A> coefficient = broadcast(ExpSeries<A>::kTerms[term + 1]);
    unrolled<Count>([&](int i) { x[i] = multiply_add(x[i], r[i], coefficient); });
  });
  unrolled<Count>([&](int i) { x[i] *= (Vector<A>)((Bits)rounded[i] << kFractionBits); });
}

template <typename A>
ATTNHEAD_INLINE Vector<A> exp_of(Vector<A> exponent) {
  Vector<A> x[] = {exponent};
  exponentiate<A>(x);
  return x[0];
}

// Calls use(index, e^exponent(index)) for each index below `count`. Returns the powers' sum.
template <typename A, typename Exponent, typename Use>
ATTNHEAD_INLINE Vector<A> for_each_exp(int count, Exponent exponent, Use use) {
  Vector<A> sum{};
  int index = 0;
  for (; index + 4 <= count; index += 4) {
    Vector<A> x[4];
    unrolled<4>([&](int i) { x[i] = exponent(index + i); });
    exponentiate<A>(x);
    unrolled<4>([&](int i) { use(index + i, x[i]); });
    sum += (x[0] + x[1]) + (x[2] + x[3]);
  }
  for (; index < count; ++index) {
    const Vector<A> power = exp_of<A>(exponent(index));
    use(index, power);
    sum += power;
  }
  return sum;
}

}  // namespace
}  // namespace attnhead::cpu

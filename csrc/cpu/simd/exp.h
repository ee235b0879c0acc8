// The exponential function and tanh, on registers.
#pragma once

#include "cpu/simd/vector.h"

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

// A minimax fit of 2^r for 0 <= r <= 1, with a relative error of 9.4e-8.
struct PowerOfTwoSeries {
  static constexpr float kTerms[] = {0.0018671326f, 0.009017025f, 0.055799916f,
                                     0.24016444f,   0.6931513f,   1.0f};
};

// The same within 8.6e-5, which is a fortieth of bfloat16's rounding.
struct CoarsePowerOfTwoSeries {
  static constexpr float kTerms[] = {0.07706704f, 0.22764499f, 0.69511679f, 1.0f};
};

// The Taylor series of (e^r - 1) / r, which unlike the fit above is relatively exact near 0.
template <typename A>
struct Expm1Series;
template <>
struct Expm1Series<float> {
  static constexpr float kTerms[] = {1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1.};
};
template <>
struct Expm1Series<double> {
  static constexpr double kTerms[] = {1. / 6227020800,
                                      1. / 479001600,
                                      1. / 39916800,
                                      1. / 3628800,
                                      1. / 362880,
                                      1. / 40320,
                                      1. / 5040,
                                      1. / 720,
                                      1. / 120,
                                      1. / 24,
                                      1. / 6,
                                      1. / 2,
                                      1.};
};

// Each step is taken for all registers in turn, because one chain alone leaves the processor idle.
template <typename A, typename Series, int Count>
ATTNHEAD_INLINE void evaluate(const Vector<A> (&r)[Count], Vector<A> (&sums)[Count]) {
  unrolled<Count>([&](int i) { sums[i] = broadcast(Series::kTerms[0]); });
  unrolled<sizeof(Series::kTerms) / sizeof(A) - 1>([&](int term) {
    const Vector<A> coefficient = broadcast(Series::kTerms[term + 1]);
    unrolled<Count>([&](int i) { sums[i] = multiply_add(sums[i], r[i], coefficient); });
  });
}

// Splits each x, which must be too small to overflow, into n ln(2) + r, and calls
// finish(i, 2^n, r, the series at r). Below the normal range 2^n is 0. NaN stays NaN.
template <typename A, typename Series, int Count, typename Finish>
ATTNHEAD_INLINE void expand_power(const Vector<A> (&x)[Count], Finish finish) {
  using Limits = std::numeric_limits<A>;
  using Bits = Simd<std::make_unsigned_t<Integer<A>>, kLanes<A>>;
  constexpr int kFractionBits = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  constexpr A kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;
  // Adding this rounds to n, and leaves n + bias in the low bits.
  constexpr A kRounder = A(3) * (int64_t{1} << (kFractionBits - 1)) + kBias;

  Vector<A> rounded[Count], r[Count], sums[Count];
  unrolled<Count>([&](int i) {
    r[i] = maximum(broadcast(-kBias * kLn2), x[i]);  // at n = -bias, the bits of 2^n are all zero
    rounded[i] = multiply_add(r[i], broadcast(kLog2E), broadcast(kRounder));
    r[i] = multiply_add(rounded[i] - kRounder, broadcast(-kLn2), r[i]);
  });
  evaluate<A, Series>(r, sums);
  unrolled<Count>(
      [&](int i) { finish(i, (Vector<A>)((Bits)rounded[i] << kFractionBits), r[i], sums[i]); });
}

// e^x in place. Exactly 1 at 0. `Coarse` is for results that will be rounded to bfloat16.
template <typename A, bool Coarse = false, int Count>
ATTNHEAD_INLINE void exponentiate(Vector<A> (&x)[Count]) {
#ifdef ATTNHEAD_SCALES_BY_POWERS
  if constexpr (std::is_same_v<A, float>) {
    Vector<A> r[Count], series[Count];
    unrolled<Count>([&](int i) { r[i] = above_floor(x[i] *= 1.44269504f); });
    evaluate<A, std::conditional_t<Coarse, CoarsePowerOfTwoSeries, PowerOfTwoSeries>>(r, series);
    return unrolled<Count>([&](int i) { x[i] = times_two_to_floor(series[i], x[i]); });
  }
#endif
  expand_power<A, ExpSeries<A>>(
      x, [&](int i, Vector<A> power, Vector<A>, Vector<A> series) { x[i] = series * power; });
}

// tanh(x / 2) in place, as m / (2 + m) with m = e^-|x| - 1, and then the sign of x.
template <typename A, int Count>
ATTNHEAD_INLINE void take_tanh_of_half(Vector<A> (&x)[Count]) {
  constexpr Integer<A> kSign = std::numeric_limits<Integer<A>>::min();
  Vector<A> negative[Count];
  unrolled<Count>([&](int i) { negative[i] = (Vector<A>)((Integers<A>)x[i] | kSign); });
  expand_power<A, Expm1Series<A>>(
      negative, [&](int i, Vector<A> power, Vector<A> r, Vector<A> series) {
        const Vector<A> m = multiply_add(series, r * power, power - 1);
        x[i] = (Vector<A>)(((Integers<A>)(m / (2 + m)) & ~kSign) | ((Integers<A>)x[i] & kSign));
      });
}

template <typename A>
ATTNHEAD_INLINE Vector<A> exp_of(Vector<A> exponent) {
  Vector<A> x[] = {exponent};
  exponentiate<A>(x);
  return x[0];
}

template <typename A>
struct Exp {
  ATTNHEAD_INLINE Vector<A> operator()(Vector<A> exponent) const { return exp_of<A>(exponent); }
};

// A row of softmax keeps its shift until a score passes it by this much, so the output is seldom
// rescaled.
constexpr int kShiftMargin = 4;

// Calls use(index, e^exponent(index)) for each index from `first` up to `count`, `Size` at a time
// and then fewer. Returns `sum` plus the powers.
template <typename A, bool Coarse = false, int Size = 2 * kBlockVectors, typename Exponent,
          typename Use>
ATTNHEAD_INLINE Vector<A> for_each_exp(int count, Exponent exponent, Use use, int first = 0,
                                       Vector<A> sum = Vector<A>{}) {
  for (; first + Size <= count; first += Size) {
    Vector<A> x[Size];
    unrolled<Size>([&](int i) { x[i] = exponent(first + i); });
    exponentiate<A, Coarse>(x);
    unrolled<Size>([&](int i) { use(first + i, x[i]); });
    unrolled<Size / 2>([&](int i) { x[i] += x[i + Size / 2]; });
    unrolled<Size / 4>([&](int i) { x[i] += x[i + Size / 4]; });
    sum += Size == 8 ? x[0] + x[1 % Size] : x[0];
  }
  if constexpr (Size == 1) {
    return sum;
  } else {
    return for_each_exp<A, Coarse, Size == 8 ? 4 : 1>(count, exponent, use, first, sum);
  }
}

}  // namespace
}  // namespace attnhead::cpu

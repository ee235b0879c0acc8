// Single steps of masked softmax and its gradient, which every back end shares.
//
// `Real` is a scalar on CUDA and a vector on the CPU. The functions are static because each CPU
// instruction set compiles a copy of its own.
#pragma once

#include <cmath>

#include "common/portability.h"

namespace attnhead {

// A selection and not a sum, so that a NaN behind the mask has no effect.
template <typename Condition, typename Real>
static ATTNHEAD_INLINE Real hide_unless(Condition visible, Real score) {
  return visible ? score : Real{} - INFINITY;
}

template <typename Real>
static ATTNHEAD_INLINE Real apply_mask(Real score, Real mask, bool mask_is_boolean) {
  return mask_is_boolean ? hide_unless(mask != 0, score) : score + mask;
}

// What to subtract from a row's scores. With no visible key, -inf - -inf would be NaN.
template <typename Real>
static ATTNHEAD_INLINE Real softmax_shift(Real row_max) {
  return row_max == -INFINITY ? Real{} : row_max;
}

// What to multiply a row's exponentials by. A row with no visible key stays zero; NaN stays NaN.
template <typename Real>
static ATTNHEAD_INLINE Real softmax_normalizer(Real row_sum) {
  return row_sum == 0 ? Real{} : 1 / row_sum;
}

// A key's weight is exp(score - shift) / sum, and the row's lse is shift + log(sum).
template <typename Real>
struct FinishedRow {
  Real shift, sum;
  Real normalizer;  // turns a sum weighted by exp(score - max) into one weighted by P
};

// `sum` is of exp(score - max) over the keys. A row without a sink has one of -inf.
template <typename Real, typename Exp>
static ATTNHEAD_INLINE FinishedRow<Real> finish_row(Real max, Real sum, Real sink, Exp exp) {
  const Real shift = softmax_shift(sink > max ? sink : max), shrink = exp(max - shift);
  const Real total = sum * shrink + exp(sink - shift);
  return {shift, total, shrink * softmax_normalizer(total)};
}

// What backward subtracts from a row's dP. `dot` is sum(P * dP), which is also dO . O.
template <typename Real>
static ATTNHEAD_INLINE Real row_delta(Real dot, Real grad_lse, Real row_sum) {
  return row_sum == 0 ? Real{} : dot - grad_lse;
}

// The gradient of a logit: P * (dP - delta).
template <typename Real>
static ATTNHEAD_INLINE Real logit_gradient(Real weight, Real grad_weight, Real delta) {
  return weight * (grad_weight - delta);
}

}  // namespace attnhead

// How a mask changes a score, and what softmax does with a row that sees no key.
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

}  // namespace attnhead

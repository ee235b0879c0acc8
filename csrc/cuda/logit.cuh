// From one scaled score to its logit, for kernels that do not work on whole tiles of one head.
#pragma once

#include "common/head.h"
#include "common/transform.h"
#include "cuda/elements.cuh"

namespace attnhead::cuda {

// What a curve computes with. A product is rounded by itself, and never fused into the next step,
// so that forward and backward get the same bits.
struct CurveMath {
  __device__ __forceinline__ static float multiply(float a, float b) { return __fmul_rn(a, b); }
  __device__ __forceinline__ static double multiply(double a, double b) { return __dmul_rn(a, b); }

  template <typename A, int Count>
  __device__ __forceinline__ static void tanh_of_product(A (&x)[Count], A factor) {
#pragma unroll
    for (int i = 0; i < Count; ++i) x[i] = tanh(multiply(x[i], factor));
  }
};

// One score, as common/transform.h wants it. T is the inputs' type.
template <typename T, typename A = Arithmetic<T>>
struct OneScore {
  const Problem& p;
  const Query<A>& query;
  const int key;
  A value, derivative = 1;

  template <typename Curve>
  __device__ __forceinline__ void apply_curve(Curve curve) {
    A score[] = {value}, own[1];
    curve(CurveMath{}, score, own);
    value = score[0], derivative *= own[0];
  }

  template <typename Bias>
  __device__ __forceinline__ void add_bias(Bias bias) {
    value += bias(A(key - query.position));
  }
  __device__ __forceinline__ A slope() const { return query.slope; }

  // An unseen key may lie past the mask's end.
  __device__ __forceinline__ void apply_mask() {
    if (!p.mask.present() || !query.seen.contains(key)) return;
    if (has_sparse_mask(p)) {
      value = hide_unless(query.sparse_mask_shows(p, key), value);
      return;
    }
    with_mask_type<T>(p.mask.dtype, [&](auto type) {
      using Mask = decltype(type);
      value = attnhead::apply_mask<A>(value, widen(query.mask(p).template at<Mask>(0, key)),
                                      std::is_same_v<Mask, uint8_t>);
    });
  }

  __device__ __forceinline__ void hide_unseen() {
    value = hide_unless(query.seen.contains(key), value);
  }
};

template <typename T, typename A>
__device__ __forceinline__ A logit(const Problem& p, const Query<A>& query, int key, A score) {
  OneScore<T> one{p, query, key, score};
  to_logits<A>(p, one);
  return one.value;
}

// d logit / d score
template <typename T, typename A>
__device__ __forceinline__ A logit_derivative(const Problem& p, const Query<A>& query, int key,
                                              A score) {
  OneScore<T> one{p, query, key, score};
  transform<A>(p, one);
  return one.derivative;
}

}  // namespace attnhead::cuda

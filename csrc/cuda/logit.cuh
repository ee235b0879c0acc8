// From one scaled score to its logit, for kernels that do not work on whole tiles of one head.
#pragma once

#include "common/head.h"
#include "common/score.h"
#include "cuda/elements.cuh"

namespace attnhead::cuda {

// `tanh(score / cap)`, for the soft cap.
template <typename A>
__device__ __forceinline__ A cap_tanh(const Problem& p, A score) {
  return tanh(score * (1 / A(p.softcap)));
}

template <typename T, typename A>
__device__ __forceinline__ A logit(const Problem& p, const Query<A>& query, int key, A score) {
  if (!query.seen.contains(key)) return -INFINITY;
  if (p.softcap != 0) score = A(p.softcap) * cap_tanh(p, score);
  if (p.slopes.present()) score += alibi_bias<A>(query.slope, key - query.position);
  if (!p.mask.present()) return score;
  with_mask_type<T>(p.mask.dtype, [&](auto type) {
    using Mask = decltype(type);
    score = apply_mask<A>(score, widen(query.mask(p).template at<Mask>(0, key)),
                          std::is_same_v<Mask, uint8_t>);
  });
  return score;
}

}  // namespace attnhead::cuda

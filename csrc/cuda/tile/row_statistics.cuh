// The sums behind a row's statistics. Each lane adds its own keys, and they are joined at the end.
// `exp` is for the logits' unit.
#pragma once

#include "common/statistics.h"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {

template <typename A, typename Exp>
__device__ __forceinline__ void raise_max(RowSums<A>& row, A max, Exp exp) {
  const A drop = row.max - softmax_shift(max);
  shift_sums(row.sum, row.weighted, drop, exp(drop));
  row.max = max;
}

// logits[i] is of the key `first + step(i)`. Keys come in rising order.
template <typename A, int Count, typename Step, typename Exp>
__device__ __forceinline__ void add_logits(RowSums<A>& row, const A (&logits)[Count], int first,
                                           Step step, int target, Exp exp) {
  A max = row.max;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (logits[i] > max) max = logits[i], row.argmax = first + step(i);
    if (step(i) == target - first) row.target = logits[i];
  }
  raise_max(row, max, exp);
  const A shift = softmax_shift(max);
#pragma unroll
  for (const A logit : logits) {
    const A weight = exp(logit - shift);
    row.sum += weight;
    row.weighted += weight * fmax(logit - shift, A(kLowestDifference));
  }
}

template <int Lanes, typename A, typename Exp>
__device__ __forceinline__ void join_lanes(RowSums<A>& row, Exp exp) {
  const A max = max_over_lanes<Lanes>(row.max);
  unsigned first = row.max == max ? row.argmax : -1;
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) {
    first = min(first, __shfl_xor_sync(kAllLanes, first, step));
  }
  raise_max(row, max, exp);
  row = {max, sum_over_lanes<Lanes>(row.sum), sum_over_lanes<Lanes>(row.weighted),
         max_over_lanes<Lanes>(row.target), int(first)};
}

}  // namespace attnhead::cuda

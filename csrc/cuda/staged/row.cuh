// Softmax over one row that a warp owns. The warp takes the keys in runs, one cell wide.
#pragma once

#include "common/score.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {

constexpr int kRowWarps = 4, kRowThreads = kRowWarps * kWarpSize;
constexpr int kLoadsInFlight = kLiveCell / kWarpSize;  // per lane

// Launches a warp for each row of `rows`.
template <typename Params>
void launch_rows(const Backend& backend, void (*kernel)(Params), const Tensor& rows,
                 const Params& p) {
  launch(backend, kernel, row_tile_count(rows, kRowWarps), kRowThreads, 0, p);
}

// The keys below `end`.
struct WholeRow {
  int end;
  __device__ bool has_run(int) const { return true; }
};

// Calls action(this lane's first key of a run, its logits). `logit_of` takes keys past the end.
template <typename A, typename Keys, typename Logit, typename Action>
__device__ __forceinline__ void for_each_run(Keys keys, Logit logit_of, Action action) {
  for (int key = threadIdx.x % kWarpSize; key < keys.end; key += kLiveCell) {
    if (!keys.has_run(key / kLiveCell)) continue;
    A run[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) run[i] = logit_of(key + i * kWarpSize);
    action(key, run);
  }
}

// A key's weight is then exp(logit - shift) / sum.
template <typename A, typename Keys, typename Logit>
__device__ __forceinline__ FinishedRow<A> sum_row(Keys keys, Logit logit_of, A sink) {
  A lane_max = -INFINITY, lane_sum = 0;
  for_each_run<A>(keys, logit_of, [&](int, const A(&run)[kLoadsInFlight]) {
    A new_max = lane_max;
#pragma unroll
    for (const A logit : run) new_max = fmax(new_max, logit);
    const A shift = softmax_shift(new_max);
    lane_sum *= exp(lane_max - shift);
#pragma unroll
    for (const A logit : run) lane_sum += exp(logit - shift);
    lane_max = new_max;
  });
  const A max = max_over_lanes<kWarpSize>(lane_max);
  const A sum = sum_over_lanes<kWarpSize>(lane_sum * exp(lane_max - softmax_shift(max)));
  return finish_row(max, sum, sink, [](A x) { return exp(x); });
}

// Calls action(key, its weight) for this lane's keys.
template <typename A, typename Keys, typename Logit, typename Action>
__device__ __forceinline__ void for_each_weight(Keys keys, Logit logit_of, FinishedRow<A> row,
                                                Action action) {
  const A normalizer = softmax_normalizer(row.sum);
  for_each_run<A>(keys, logit_of, [&](int first, const A(&run)[kLoadsInFlight]) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int key = first + i * kWarpSize;
      if (key < keys.end) action(key, exp(run[i] - row.shift) * normalizer);
    }
  });
}

}  // namespace attnhead::cuda

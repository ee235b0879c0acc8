// Softmax over keys that arrive one tile at a time.
#pragma once

#include "common/score.h"
#include "cuda/tile/register_tile.cuh"

namespace attnhead::cuda {

template <typename Scores, typename Scorer>
class OnlineSoftmax {
  static_assert(Scores::kWholeRowsInWarp);
  static constexpr int kRows = Scores::kThreadRows;

 public:
  __device__ OnlineSoftmax() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) max_[i] = -INFINITY, sum_[i] = 0;
  }

  // What brings each row's earlier sums to its new maximum.
  struct Shrink {
    float row[kRows];

    template <typename Out>
    __device__ __forceinline__ void rescale(Out& out) const {
      out.for_each([&](float& value, int i, int) { value *= row[i]; });
    }
  };

  // Turns scores into weights.
  __device__ __forceinline__ Shrink update(Scores& scores) {
    Shrink shrink;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float new_max = max_[i];
#pragma unroll
      for (const float score : scores.values[i]) new_max = fmaxf(new_max, score);
      new_max = max_over_lanes<Scores::kLanesPerRow>(new_max);
      const float shift = softmax_shift(new_max);
      sum_[i] *= shrink.row[i] = Scorer::exp(max_[i] - shift);
      max_[i] = new_max;
#pragma unroll
      for (float& score : scores.values[i]) sum_[i] += score = Scorer::exp(score - shift);
    }
    return shrink;
  }

  // Calls action(i, the maximum of this thread's row i, its sum).
  template <typename Action>
  __device__ __forceinline__ void for_each_row(Action action) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      action(i, max_[i], sum_over_lanes<Scores::kLanesPerRow>(sum_[i]));
    }
  }

 private:
  float max_[kRows], sum_[kRows];  // sum_ covers only this thread's columns
};

}  // namespace attnhead::cuda

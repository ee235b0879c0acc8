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

  // Turns scores into weights, and brings `out` and the sums to the new maximum.
  template <typename Out>
  __device__ __forceinline__ void update(Scores& scores, Out& out) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float new_max = max_[i];
#pragma unroll
      for (const float score : scores.values[i]) new_max = fmaxf(new_max, score);
      new_max = max_over_lanes<Scores::kLanesPerRow>(new_max);
      const float shift = softmax_shift(new_max), shrink = Scorer::exp(max_[i] - shift);
      max_[i] = new_max;
      sum_[i] *= shrink;
#pragma unroll
      for (float& value : out.values[i]) value *= shrink;
#pragma unroll
      for (float& score : scores.values[i]) sum_[i] += score = Scorer::exp(score - shift);
    }
  }

  // Normalizes `out`, and writes each row's shift and sum.
  template <typename Out>
  __device__ __forceinline__ void finish(Out& out, const Matrix& row_state, int first_query) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float sum = sum_over_lanes<Scores::kLanesPerRow>(sum_[i]);
      const float normalizer = softmax_normalizer(sum);
#pragma unroll
      for (float& value : out.values[i]) value *= normalizer;
      const int query = first_query + Scores::row(i);
      if (Scores::column(0) == 0 && query < row_state.rows) {
        row_state.at<float>(query, 0) = softmax_shift(max_[i]);
        row_state.at<float>(query, 1) = sum;
      }
    }
  }

 private:
  float max_[kRows], sum_[kRows];  // sum_ covers only this thread's columns
};

}  // namespace attnhead::cuda

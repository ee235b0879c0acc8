// The fused backward pass's workspace. backward_rows.cu fills it and empties it.
#pragma once

#include "cuda/fused/variant.cuh"

namespace attnhead::cuda {

// What turns a row's scores into P and dS. All zero for the rows that pad a tile.
struct alignas(16) RowTerms {
  float shift, normalizer, delta, unused;
};

// One head's workspace: RowTerms for each query, then the float32 sums of dQ. Queries are padded
// to a multiple of 8, and dims to their bucket.
class Workspace {
 public:
  static constexpr int kRowPadding = 8, kTermColumns = sizeof(RowTerms) / sizeof(float);

  __device__ explicit Workspace(const Matrix& matrix)
      : terms_(reinterpret_cast<RowTerms*>(matrix.data)), rows_(matrix.rows) {}

  __device__ RowTerms* terms(int query) const { return terms_ + query; }

  // dQ lies in blocks of 8 rows x 16 columns. Of each, a thread of a RegisterTile holds 4 values,
  // in the pair of columns from 2 * (lane % 4) and in the pair 8 further on. Whether it adds them
  // one by one or `ByFours`, they lie so that the warp's additions are contiguous.
  template <bool ByFours>
  __device__ static constexpr int grad_q_step(int rows, int columns, int dim) {
    const int lane = rows % 8 * 4 + columns % 8 / 2, value = columns % 16 / 8 * 2 + columns % 2;
    return rows / 8 * 8 * dim + columns / 16 * 128 +
           (ByFours ? 4 * lane + value : lane + 32 * value);
  }

  template <bool ByFours>
  __device__ float* grad_q(int query, int column, int dim) const {
    float* eight_rows = reinterpret_cast<float*>(terms_ + rows_) + int64_t{query / 8 * 8} * dim;
    return eight_rows + grad_q_step<ByFours>(query % 8, column, dim);
  }

 private:
  RowTerms* terms_;
  int rows_;
};

}  // namespace attnhead::cuda

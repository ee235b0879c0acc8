// The fused backward pass's workspace, and the small kernels that fill it and empty it.
#pragma once

#include "cuda/sm80/dispatch.cuh"

namespace attnhead::cuda::sm80 {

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

  __device__ float* grad_q(int query, int column, int dim) const {
    float* eight_rows = reinterpret_cast<float*>(terms_ + rows_) + int64_t{query / 8 * 8} * dim;
    return eight_rows + grad_q_step(query % 8, column, dim);
  }

  // dQ lies in 8 x 8 blocks, even columns first. A warp that adds one value of a RegisterTile then
  // touches 128 bytes in a row.
  __device__ static constexpr int grad_q_step(int rows, int columns, int dim) {
    return rows / 8 * 8 * dim + columns / 8 * 64 + columns % 2 * 32 + rows % 8 * 4 +
           columns % 8 / 2;
  }

 private:
  RowTerms* terms_;
  int rows_;
};

// In the two kernels below, 8 lanes share a query and each takes every eighth chunk.
constexpr int kLanesPerQuery = 8, kQueriesPerBlock = 32;
constexpr int kRowKernelThreads = kLanesPerQuery * kQueriesPerBlock;

template <typename T>
struct alignas(16) Chunk {
  T elements[kChunk];
};

template <typename T>
__global__ __launch_bounds__(kRowKernelThreads) void prepare_rows(const AttentionBackwardParams p) {
  const RowTile block(p.q, kQueriesPerBlock);
  const int query = block.first_row + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;
  const int columns = query < p.q.rows ? p.out.columns : 0;

  float delta = 0;
  for (int column = lane * kChunk; column < columns; column += kLanesPerQuery * kChunk) {
    const Chunk<T> out = block.of(p.out).at<Chunk<T>>(query, column);
    const Chunk<T> grad = block.of(p.grad_out).at<Chunk<T>>(query, column);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) delta += widen(out.elements[i]) * widen(grad.elements[i]);
  }
  delta = sum_over_lanes<kLanesPerQuery>(delta);
  if (lane != 0 || query >= p.q.rows) return;
  const Matrix state = block.of(p.row_state);
  const float sum = state.at<float>(query, 1);
  delta =
      row_delta(delta, p.grad_lse.present() ? block.of(p.grad_lse).at<float>(query, 0) : 0, sum);
  if (p.delta.present()) block.of(p.delta).at<float>(query, 0) = delta;
  *Workspace(block.of(p.workspace)).terms(query) = {state.at<float>(query, 0),
                                                    softmax_normalizer(sum), delta, 0};
}

template <typename T>
__global__ __launch_bounds__(kRowKernelThreads) void write_grad_q(const AttentionBackwardParams p) {
  const RowTile block(p.q, kQueriesPerBlock);
  const int query = block.first_row + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;
  const int columns = query < p.q.rows ? p.q.columns : 0;
  const int dim = p.workspace.columns - Workspace::kTermColumns;
  const Workspace workspace(block.of(p.workspace));
  const float scale = p.scale;

  for (int column = lane * kChunk; column < columns; column += kLanesPerQuery * kChunk) {
    const float4 even = *reinterpret_cast<float4*>(workspace.grad_q(query, column, dim));
    const float4 odd = *reinterpret_cast<float4*>(workspace.grad_q(query, column + 1, dim));
    const float sums[kChunk] = {even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w};
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.elements[i] = narrow<T>(scale * sums[i]);
    block.of(p.grad_q).at<uint4>(query, column) = reinterpret_cast<uint4&>(chunk);
  }
}

}  // namespace attnhead::cuda::sm80

// The small kernels that fill the backward pass's workspace and empty it.
#include "cuda/fused/backward_workspace.cuh"
#include "cuda/fused/kernels.h"

namespace attnhead::cuda {
namespace {

// 8 lanes share a query, and take its columns in turn.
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
  *Workspace(block.of(p.workspace)).terms(query) = {state.at<float>(query, 0),
                                                    softmax_normalizer(sum), delta, 0};
}

template <typename T, bool ByFours>
__global__ __launch_bounds__(kRowKernelThreads) void write_grad_q(const AttentionBackwardParams p) {
  const RowTile block(p.q, kQueriesPerBlock);
  const int query = block.first_row + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;
  const int columns = query < p.q.rows ? p.q.columns : 0;
  const int dim = p.workspace.columns - Workspace::kTermColumns;
  const Workspace workspace(block.of(p.workspace));
  const float scale = p.scale;

  for (int first = lane * 16; first < columns; first += kLanesPerQuery * 16) {
    // A row of a block is four runs of four floats.
    constexpr int kRunStep = ByFours ? 4 : 32;
    const float* row = workspace.grad_q<ByFours>(query, first, dim);
    float4 runs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = *reinterpret_cast<const float4*>(row + i * kRunStep);
    Chunk<T> chunks[2];
#pragma unroll
    for (int column = 0; column < 16; ++column) {
      const int at = Workspace::grad_q_step<ByFours>(0, column, 0);
      const float sum = (&runs[at / kRunStep].x)[at % kRunStep];
      chunks[column / kChunk].elements[column % kChunk] = narrow<T>(scale * sum);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i * kChunk >= columns) break;
      block.of(p.grad_q).at<uint4>(query, first + i * kChunk) = reinterpret_cast<uint4&>(chunks[i]);
    }
  }
}

// These kernels take a packed call's rows as they lie.
void launch_by_row(const Backend& backend, void (*kernel)(AttentionBackwardParams),
                   AttentionBackwardParams p) {
  if (p.query_spans.present()) p.q.batches = 1;
  launch(backend, kernel, row_tile_count(p.q, kQueriesPerBlock), kRowKernelThreads, 0, p);
}

}  // namespace

void launch_prepare_rows(const Backend& backend, const AttentionBackwardParams& p) {
  with_16_bit_type(p.q.dtype,
                   [&](auto type) { launch_by_row(backend, prepare_rows<decltype(type)>, p); });
}

void launch_write_grad_q(const Backend& backend, const AttentionBackwardParams& p, bool by_fours) {
  with_16_bit_type(p.q.dtype, [&](auto type) {
    using T = decltype(type);
    launch_by_row(backend, by_fours ? write_grad_q<T, true> : write_grad_q<T, false>, p);
  });
}

}  // namespace attnhead::cuda

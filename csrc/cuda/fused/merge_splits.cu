// Joins the splits that a decoding kernel has left in DecodeParams::partials.
#include "common/head.h"
#include "common/score.h"
#include "cuda/elements.cuh"
#include "cuda/fused/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {
namespace {

constexpr int kThreads = 128;

// A block owns one query of one head.
template <typename T>
__global__ __launch_bounds__(kThreads) void merge_splits(const DecodeParams p) {
  using A = Arithmetic<T>;
  const RowTile block(p.q, 1);
  const int query = block.first_row, dim = p.v.columns, lane = threadIdx.x % kWarpSize;
  const Matrix partials =
      block.of(p.partials).slice_rows({query * p.splits, (query + 1) * p.splits});

  A max = -INFINITY, sum = 0;
  for (int i = lane; i < p.splits; i += kWarpSize) max = fmax(max, partials.at<A>(i, dim));
  max = max_over_lanes<kWarpSize>(max);
  const auto weight = [&](int i) { return exp(partials.at<A>(i, dim) - softmax_shift(max)); };
  for (int i = lane; i < p.splits; i += kWarpSize) sum += weight(i) * partials.at<A>(i, dim + 1);
  const auto row = finish_row(max, sum_over_lanes<kWarpSize>(sum),
                              sink_of<A>(p, block.batch, block.head), [](A x) { return exp(x); });

  for (int column = threadIdx.x; column < dim; column += kThreads) {
    A out = 0;
#pragma unroll 8
    for (int i = 0; i < p.splits; ++i) out += weight(i) * partials.at<A>(i, column);
    block.of(p.out).at<T>(query, column) = narrow<T>(out * row.normalizer);
  }
  if (p.lse.present() && threadIdx.x == 0) {
    block.of(p.lse).at<A>(query, 0) = row.shift + log(row.sum);
  }
}

}  // namespace

void launch_merge_splits(const Backend& backend, const DecodeParams& p) {
  with_float_type(p.q.dtype, [&](auto type) {
    launch(backend, merge_splits<decltype(type)>, row_tile_count(p.q, 1), kThreads, 0, p);
  });
}

}  // namespace attnhead::cuda

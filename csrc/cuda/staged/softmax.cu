// Masked softmax over whole rows, and its gradient. A warp owns a row and reads it twice, the
// second time mostly from cache.
#include "common/params.h"
#include "common/score.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kLoadsInFlight = 4;  // per lane

template <typename T, typename Score, typename Mask>
__device__ __forceinline__ void softmax_row(const Matrix& scores, const Matrix& mask,
                                            const Matrix& pattern, int query, Range seen) {
  using A = Arithmetic<T>;
  const auto score_of = [&](int key) -> A {
    if (!seen.contains(key)) return -INFINITY;
    const A score = widen(scores.at<Score>(query, key));
    if (!mask.present()) return score;
    return apply_mask<A>(score, widen(mask.at<Mask>(query, key)), std::is_same_v<Mask, uint8_t>);
  };
  const int lane = threadIdx.x % kWarpSize;

  A lane_max = -INFINITY, lane_sum = 0;
  for (int key = seen.begin + lane; key < seen.end; key += kLoadsInFlight * kWarpSize) {
    A run[kLoadsInFlight], new_max = lane_max;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) run[i] = score_of(key + i * kWarpSize);
#pragma unroll
    for (const A score : run) new_max = fmax(new_max, score);
    const A shift = softmax_shift(new_max);
    lane_sum *= exp(lane_max - shift);
#pragma unroll
    for (const A score : run) lane_sum += exp(score - shift);
    lane_max = new_max;
  }
  const A shift = softmax_shift(max_over_lanes<kWarpSize>(lane_max));
  const A sum = sum_over_lanes<kWarpSize>(lane_sum * exp(lane_max - shift));
  const A normalizer = softmax_normalizer(sum);

  for (int key = lane; key < pattern.columns; key += kLoadsInFlight * kWarpSize) {
    A run[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) run[i] = score_of(key + i * kWarpSize);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (key + i * kWarpSize >= pattern.columns) break;
      pattern.at<T>(query, key + i * kWarpSize) = narrow<T>(exp(run[i] - shift) * normalizer);
    }
  }
}

template <typename T, typename Score>
__global__ __launch_bounds__(kThreads) void softmax(const SoftmaxParams p) {
  const RowTile block(p.pattern, kWarps);
  const int query = block.first_row + threadIdx.x / kWarpSize;
  if (query >= p.pattern.rows) return;
  with_mask_type<T>(p.mask.dtype, [&](auto mask_type) {
    softmax_row<T, Score, decltype(mask_type)>(block.of(p.scores), block.of(p.mask),
                                               block.of(p.pattern), query,
                                               p.visible.keys_seen_by(query));
  });
}

template <typename T, typename Grad>
__global__ __launch_bounds__(kThreads) void softmax_backward(const SoftmaxBackwardParams p) {
  const RowTile block(p.pattern, kWarps);
  const int query = block.first_row + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (query >= p.pattern.rows) return;
  const Matrix pattern = block.of(p.pattern), grad = block.of(p.grad_pattern);

  Arithmetic<T> delta = 0;
#pragma unroll kLoadsInFlight
  for (int key = lane; key < pattern.columns; key += kWarpSize) {
    delta += widen(pattern.at<T>(query, key)) * widen(grad.at<Grad>(query, key));
  }
  delta = sum_over_lanes<kWarpSize>(delta);
#pragma unroll kLoadsInFlight
  for (int key = lane; key < pattern.columns; key += kWarpSize) {
    block.of(p.grad_scores).at<T>(query, key) =
        narrow<T>(widen(pattern.at<T>(query, key)) * (widen(grad.at<Grad>(query, key)) - delta));
  }
}

}  // namespace

void Backend::run(const SoftmaxParams& p) const {
  with_float_type(p.pattern.dtype, [&](auto type) {
    with_type_or_wider<decltype(type)>(p.scores.dtype, [&](auto score_type) {
      launch(*this, softmax<decltype(type), decltype(score_type)>,
             row_tile_count(p.pattern, kWarps), kThreads, 0, p);
    });
  });
}

void Backend::run(const SoftmaxBackwardParams& p) const {
  with_float_type(p.pattern.dtype, [&](auto type) {
    with_type_or_wider<decltype(type)>(p.grad_pattern.dtype, [&](auto grad_type) {
      launch(*this, softmax_backward<decltype(type), decltype(grad_type)>,
             row_tile_count(p.pattern, kWarps), kThreads, 0, p);
    });
  });
}

}  // namespace attnhead::cuda

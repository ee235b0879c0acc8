// Masked softmax over whole rows, and its gradient. A warp owns a row and reads it twice, the
// second time mostly from cache.
#include "cuda/staged/row.cuh"

namespace attnhead::cuda {
namespace {

template <typename T, typename Mask>
__device__ __forceinline__ void softmax_row(const Matrix& scores, const Matrix& mask,
                                            const Matrix& pattern, int query, int end) {
  using A = Arithmetic<T>;
  const auto logit_of = [&](int key) -> A {
    if (key >= end) return -INFINITY;
    const A score = widen(scores.at<T>(query, key));
    if (!mask.present()) return score;
    return apply_mask<A>(score, widen(mask.at<Mask>(query, key)), std::is_same_v<Mask, uint8_t>);
  };
  const FinishedRow<A> row = sum_row<A>(WholeRow{end}, logit_of, -INFINITY);
  for_each_weight(WholeRow{pattern.columns}, logit_of, row,
                  [&](int key, A weight) { pattern.at<T>(query, key) = narrow<T>(weight); });
}

template <typename T>
__global__ __launch_bounds__(kRowThreads) void softmax(const SoftmaxParams p) {
  const RowTile block(p.pattern, kRowWarps);
  const int query = block.first_row + threadIdx.x / kWarpSize;
  if (query >= p.pattern.rows) return;
  with_mask_type<T>(p.mask.dtype, [&](auto mask_type) {
    softmax_row<T, decltype(mask_type)>(block.of(p.scores), block.of(p.mask), block.of(p.pattern),
                                        query, p.visible.keys_seen_by(query).end);
  });
}

template <typename T>
__global__ __launch_bounds__(kRowThreads) void softmax_backward(const SoftmaxBackwardParams p) {
  const RowTile block(p.pattern, kRowWarps);
  const int query = block.first_row + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (query >= p.pattern.rows) return;
  const Matrix pattern = block.of(p.pattern), grad = block.of(p.grad_pattern);

  Arithmetic<T> delta = 0, total = 0;
#pragma unroll kLoadsInFlight
  for (int key = lane; key < pattern.columns; key += kWarpSize) {
    const Arithmetic<T> weight = widen(pattern.at<T>(query, key));
    delta += weight * widen(grad.at<T>(query, key)), total += weight;
  }
  delta = sum_over_lanes<kWarpSize>(delta);
  // Rounded weights do not add up to 1, so a dP that is the same for all would not cancel.
  if constexpr (sizeof(T) == 2) delta *= softmax_normalizer(sum_over_lanes<kWarpSize>(total));
#pragma unroll kLoadsInFlight
  for (int key = lane; key < pattern.columns; key += kWarpSize) {
    block.of(p.grad_scores).at<T>(query, key) = narrow<T>(
        logit_gradient(widen(pattern.at<T>(query, key)), widen(grad.at<T>(query, key)), delta));
  }
}

}  // namespace

void Backend::run(const SoftmaxParams& p) const {
  with_float_type(p.pattern.dtype,
                  [&](auto type) { launch_rows(*this, softmax<decltype(type)>, p.pattern, p); });
}

void Backend::run(const SoftmaxBackwardParams& p) const {
  with_float_type(p.pattern.dtype, [&](auto type) {
    launch_rows(*this, softmax_backward<decltype(type)>, p.pattern, p);
  });
}

}  // namespace attnhead::cuda

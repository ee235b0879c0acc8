// Adds tokens to a cache. See common/append.h. A warp owns a row, and then a thread an extra.
#include "common/append.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

ATTNHEAD_INLINE int64_t row_blocks(const AppendParams& p) {
  return ceil_div<int64_t>(AppendRow::count(p), kWarps);
}

template <typename T>
__device__ __forceinline__ void write_row(const AppendParams& p, const AppendRow& row) {
  using A = Arithmetic<T>;
  // The host cannot read the lengths to refuse them, and going on would lose the token in silence.
  if (!row.fits) __trap();
  const Matrix& to = row.to.tokens;
  if (!to.present()) return;
  const auto value = [&](int column) {
    return row.turned(p, column, [](const Matrix& x, int at) -> A {
      const char* const element = x.address(0, at);  // the angles are T or A
      if (is_16_bit(x.dtype)) return widen(__ldg(reinterpret_cast<const T*>(element)));
      return __ldg(reinterpret_cast<const A*>(element));
    });
  };
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) row.write_position();
  if (!row.to.scales.present()) {
    for (int i = lane; i < to.columns; i += kWarpSize) to.at<T>(0, i) = narrow<T>(value(i));
    return;
  }
  float largest = 0;
  for (int i = lane; i < to.columns; i += kWarpSize) largest = larger_size(largest, value(i));
  const float scale = int8_scale(join_over_lanes<kWarpSize>(largest, larger_size));
  if (lane == 0) row.to.scales.at<float>(0, 0) = scale;
  for (int i = lane; i < to.columns; i += kWarpSize) to.at<int8_t>(0, i) = to_int8(value(i), scale);
}

template <typename T>
__global__ __launch_bounds__(kThreads) void append(const AppendParams p) {
  const int64_t block = blockIdx.x;
  if (block < row_blocks(p)) {
    const int64_t row = block * kWarps + threadIdx.x / kWarpSize;
    if (row < AppendRow::count(p)) write_row<T>(p, AppendRow(p, row));
  } else {
    const int64_t extra = (block - row_blocks(p)) * kThreads + threadIdx.x;
    if (extra < AppendExtras::count(p)) AppendExtras::run(p, extra);
  }
}

}  // namespace

void Backend::run(const AppendParams& p) const {
  const int64_t blocks = row_blocks(p) + ceil_div<int64_t>(AppendExtras::count(p), kThreads);
  with_float_type(p.new_k.dtype, [&](auto type) {
    launch(*this, append<decltype(type)>, blocks, kThreads, 0, p);
  });
}

}  // namespace attnhead::cuda

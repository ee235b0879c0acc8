// Reductions over each aligned run of `Lanes` lanes. The whole warp must call them.
#pragma once

namespace attnhead::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// Only over lanes that are a multiple of `Apart` apart.
template <int Lanes, int Apart = 1, typename A, typename Join>
__device__ __forceinline__ A join_over_lanes(A x, Join join) {
#pragma unroll
  for (int step = Apart; step < Lanes; step *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int Lanes, int Apart = 1, typename A>
__device__ __forceinline__ A sum_over_lanes(A x) {
  return join_over_lanes<Lanes, Apart>(x, [](A a, A b) { return a + b; });
}

template <int Lanes>
__device__ __forceinline__ unsigned union_over_lanes(unsigned bits) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) bits |= __shfl_xor_sync(kAllLanes, bits, step);
  return bits;
}

// Ignores NaN. A NaN score still reaches the row's sum, and from there the result.
template <int Lanes, typename A>
__device__ __forceinline__ A max_over_lanes(A x) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) x = fmax(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

}  // namespace attnhead::cuda

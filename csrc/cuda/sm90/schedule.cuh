// A persistent grid: one block for each multiprocessor, which takes tile after tile from a counter.
#pragma once

#include <algorithm>

#include "common/sequence.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tuning.h"

namespace attnhead::cuda::sm90 {

// Heads go in groups whose shared data stays in L2. Within a group, the tiles that a causal limit
// makes longest go first: the last of the queries, or the first of the keys.
class Schedule {
 public:
  Schedule(const AttentionParams& p, TileGrid::Of side, int tile_size, int64_t bytes_per_head)
      : counter_(reinterpret_cast<unsigned*>(p.tile_counter.data)) {
    const TileGrid grid(p, side, tile_size);
    require_grid(grid.count());
    tiles_ = grid.count(), slots_ = grid.slots(), heads_ = tiles_ / slots_;
    group_ = std::clamp<int64_t>(kCachedBytes / bytes_per_head, 1, heads_);
  }

  int blocks(const Backend& backend) const { return smaller(tiles_, backend.multiprocessors()); }

  // Calls action(a tile's index in its TileGrid) for each of this block's tiles. A whole warp does.
  template <TileGrid::Of Side, typename Action>
  __device__ __forceinline__ void for_each_tile(Action action) const {
    for (unsigned turn = blockIdx.x; turn < tiles_; turn = next_turn()) {
      const unsigned first_head = turn / (group_ * slots_) * group_;
      unsigned slot = turn - first_head * slots_;
      const unsigned head = first_head + take_digit(slot, min(group_, heads_ - first_head));
      action(head * slots_ + (Side == TileGrid::kQueries ? slots_ - 1 - slot : slot));
    }
  }

 private:
  // One turn is taken after each tile, so the last one wraps the counter to zero for the next
  // launch.
  __device__ __forceinline__ unsigned next_turn() const {
    unsigned taken = 0;
    if (is_first_lane()) taken = atomicInc(counter_, tiles_ - 1);
    return gridDim.x + __shfl_sync(kAllLanes, taken, 0);
  }

  unsigned* counter_;
  unsigned tiles_, slots_, heads_, group_;
};

// With fewer registers than `take_roles` deals out, the consumers would wait for ever.
template <int Consumers, auto Kernel, typename Launch>
void launch_persistent(const Backend& backend, int shared_bytes, const Launch& arguments) {
  static const int registers = [] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, Kernel));
    return attributes.numRegs;
  }();
  if (registers < starting_registers(Consumers)) {
    throw std::runtime_error("nvcc gave a Hopper kernel too few registers; unset ATTNHEAD_KERNEL");
  }
  launch(backend, Kernel, arguments.schedule.blocks(backend), (Consumers + 1) * ptx::kGroupThreads,
         shared_bytes, arguments);
}

// The last warpgroup's first warp produces, and the warpgroups before it consume.
template <int Consumers, int Registers, typename Shared, typename Produce, typename Consume>
__device__ __forceinline__ void take_roles(Shared& shared, Produce produce, Consume consume) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  constexpr int kConsumerThreads = Consumers * ptx::kGroupThreads;
  if (threadIdx.x == 0) {
    shared.initialize(kConsumerThreads / kWarpSize);
    ptx::fence_for_async_use();
  }
  __syncthreads();
  if (threadIdx.x >= kConsumerThreads) {
    ptx::lower_register_limit<producer_registers(Consumers, Registers)>();
    if (threadIdx.x < kConsumerThreads + kWarpSize) produce();
  } else {
    ptx::raise_register_limit<Registers>();
    consume();
  }
}

// The warp's first lane writes something that all its lanes then read.
template <typename Write>
__device__ __forceinline__ void write_by_one_lane(Write write) {
  __syncwarp();
  if (is_first_lane()) write();
  __syncwarp();
}

}  // namespace attnhead::cuda::sm90

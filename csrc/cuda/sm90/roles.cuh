// A persistent grid: one block for each multiprocessor, whose warps have three roles. The planner
// takes task after task from a counter, the loader brings their tiles, and the consumers multiply.
#pragma once

#include "cuda/fused/schedule.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tuning.h"

namespace attnhead::cuda::sm90 {

// The named barriers. __syncthreads has 0.
constexpr int kNextTaskBarrier = 1, kFirstConsumerBarrier = 2;

// One tile, with one of its heads. Empty rows say that there are no more.
template <typename Head>
struct Plan {
  Assignment work;
  Head head;
  int head_index;
  unsigned tiles_before;  // in this block
  Range walk;  // from the first live step's key or query, or LiveTiles::kNone, to the last one seen

  __device__ const Place& place() const { return work.place; }
  __device__ bool is_end() const { return work.place.rows.empty(); }
  __device__ bool has_steps() const { return walk.begin != LiveTiles::kNone; }
  __device__ bool ends_tile() const { return head_index + 1 == work.heads.end; }
  __device__ bool ends_task() const { return work.ends_task && ends_tile(); }
};

// The warp's first lane writes something that all its lanes then read.
template <typename Write>
__device__ __forceinline__ void write_by_one_lane(Write write) {
  __syncwarp();
  if (is_first_lane()) write();
  __syncwarp();
}

// One turn is taken after each task, so the last one wraps the counter to zero for the next launch.
__device__ __forceinline__ unsigned next_turn(const Tensor& counter, unsigned tasks) {
  auto* const taken = reinterpret_cast<unsigned*>(counter.data);
  unsigned turn = 0;
  if (is_first_lane()) turn = gridDim.x + atomicInc(taken, tasks - 1);
  return __shfl_sync(kAllLanes, turn, 0);
}

// The planner's warp. describe(plan) fills in its head, and walk(plan) gives its walk. All is
// written in small steps, because the warp has few registers.
template <typename Shared, typename Launch, typename Describe, typename Walk>
__device__ __forceinline__ void plan_tasks(Shared& shared, const Launch& launch, Describe describe,
                                           Walk walk) {
  const Schedule& schedule = launch.schedule;
  Filler<2> plans(shared.plan_ring);
  for (unsigned turn = blockIdx.x, index = 0, member = 0, tiles = 0; turn < schedule.tasks();) {
    auto& plan = shared.plans[plans.acquire()];
    write_by_one_lane([&] {
      schedule.assign(plan.work, launch.p, turn, index);
      plan.head_index = plan.work.heads.begin + member, plan.tiles_before = tiles;
    });
    if (!plan.place().rows.empty()) {
      describe(plan);
      write_by_one_lane([&] { plan.head.find_unmasked_keys(launch.p); });
      write_by_one_lane([&] { plan.walk = walk(plan); });
      plans.publish();
      // A task taken too soon could have gone to a block that is free earlier.
      if (plan.ends_task()) ptx::wait_at_barrier(kNextTaskBarrier, 2 * kWarpSize);
      ++member;
      if (!plan.ends_tile()) continue;
      ++tiles;
    }
    member = 0, ++index;
    if (plan.work.ends_task) index = 0, turn = next_turn(launch.p.tile_counter, schedule.tasks());
  }
  auto& end = shared.plans[plans.acquire()];
  write_by_one_lane([&] { end.work.place.rows = {0, 0}; });
  plans.publish();
}

// The loader's warp. It calls load(plan, after_step), which must call after_step(the first key or
// query of a step, that of the next) for each. The planner is set going kPlanningSteps before the
// task's last.
template <int StepSize, typename Shared, typename Load>
__device__ __forceinline__ void load_plans(Shared& shared, Load load) {
  for (Reader<2> plans(shared.plan_ring);; plans.release()) {
    const auto& plan = shared.plans[plans.acquire()];
    if (plan.is_end()) return;
    const auto is_late = [&](int step) {
      return step == LiveTiles::kNone || step >= plan.walk.end - (kPlanningSteps + 1) * StepSize;
    };
    const auto ask_for_task = [&] {
      if (plan.ends_task()) ptx::arrive_at_barrier(kNextTaskBarrier, 2 * kWarpSize);
    };
    if (is_late(plan.walk.begin)) ask_for_task();
    load(plan, [&](int step, int next) {
      if (!is_late(step) && is_late(next)) ask_for_task();
    });
  }
}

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
  launch(backend, Kernel, smaller(arguments.schedule.tasks(), backend.multiprocessors()),
         (Consumers + 1) * ptx::kGroupThreads, shared_bytes, arguments);
}

// The last warpgroup has the loader and the planner, and the warpgroups before it consume.
template <int Consumers, int Registers, typename Shared, typename MakePlans, typename Load,
          typename Consume>
__device__ __forceinline__ void take_roles(Shared& shared, MakePlans make_plans, Load load,
                                           Consume consume) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  constexpr int kConsumerThreads = Consumers * ptx::kGroupThreads;
  if (threadIdx.x == 0) {
    shared.plan_ring.initialize(kConsumerThreads / kWarpSize + 1);  // the loader reads it too
    shared.initialize(kConsumerThreads / kWarpSize);
    ptx::fence_for_async_use();
  }
  __syncthreads();
  if (threadIdx.x >= kConsumerThreads) {
    ptx::lower_register_limit<producer_registers(Consumers, Registers)>();
    // Taken from one lane, so that the compiler may use the warp's uniform registers.
    const unsigned warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize % 4, 0);
    if (warp == 0) {
      load();
    } else if (warp == 1) {
      make_plans();
    }
  } else {
    ptx::raise_register_limit<Registers>();
    consume();
  }
}

}  // namespace attnhead::cuda::sm90

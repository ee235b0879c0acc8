// Hopper's synchronisation: mbarriers, barriers of some warps, and the fence before TMA and wgmma.
#pragma once

#include <cstdint>

#include "cuda/ptx/target.cuh"

namespace attnhead::cuda::ptx {

// In shared memory. A phase ends when its arrivals and the bytes that they announced are all in.
struct alignas(8) Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  // Releases this thread's earlier reads and writes.
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The copies may have been started already: the count of bytes may be negative meanwhile.
  __device__ __forceinline__ void arrive_expecting(unsigned bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of a phase of this parity. On a new barrier, the phase before the first is
  // odd.
  __device__ __forceinline__ void wait(unsigned parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// `threads` counts those that wait and those that only arrive. __syncthreads has barrier 0.
__device__ __forceinline__ void wait_at_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_at_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Between this thread's ordinary writes to shared memory, and a barrier after which TMA or wgmma
// uses them.
__device__ __forceinline__ void fence_for_async_use() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace attnhead::cuda::ptx

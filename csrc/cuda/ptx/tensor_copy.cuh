// TMA: one thread asks for a box of a tensor.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

// Before CUDA 12.8 the block's own shared memory has to be called the cluster's.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define ATTNHEAD_OWN_SHARED "shared::cta"
#else
#define ATTNHEAD_OWN_SHARED "shared::cluster"
#endif

namespace attnhead::cuda::ptx {

// `map` lies in a __grid_constant__ parameter. What is outside the tensor arrives as zeros, and
// `done` is credited with the whole box.
__device__ __forceinline__ void load_box(unsigned target, const CUtensorMap& map, int column,
                                         int row, int head, int batch, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d." ATTNHEAD_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&done))
      : "memory");
}

}  // namespace attnhead::cuda::ptx

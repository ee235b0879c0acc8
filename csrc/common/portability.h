#pragma once

// Marks code that the host and the GPU both run.
#ifdef __CUDACC__
#define ATTNHEAD_INLINE __host__ __device__ __forceinline__
#else
#define ATTNHEAD_INLINE inline __attribute__((always_inline))
#endif

// Marks a short loop that nvcc would unroll at a cost in registers.
#ifdef __CUDA_ARCH__
#define ATTNHEAD_ROLLED _Pragma("unroll 1")
#else
#define ATTNHEAD_ROLLED
#endif

#pragma once

// Marks code that the host and the GPU both run.
#ifdef __CUDACC__
#define ATTNHEAD_INLINE __host__ __device__ __forceinline__
#else
#define ATTNHEAD_INLINE inline __attribute__((always_inline))
#endif

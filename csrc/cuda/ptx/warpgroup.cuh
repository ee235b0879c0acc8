// The instructions that the four warps of a warpgroup issue together: wgmma and setmaxnreg.
#pragma once

#include "cuda/ptx/matrix.cuh"

namespace attnhead::cuda::ptx {

constexpr int kGroupThreads = 128;

template <int Registers>
__device__ __forceinline__ void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Orders earlier accesses to registers before the wgmmas that follow.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the `Newest` committed groups.
template <int Newest>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Newest) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving the register's
// uses across the neighbouring fence or wait.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(unsigned& x) { asm volatile("" : "+r"(x)::"memory"); }

// An operand in panels with a 128-byte swizzle. A K-major one has its depth along the panels' rows,
// and an MN-major one down them.
template <bool MnMajor>
struct Descriptor {
  uint64_t bits;

  // Only an MN-major operand that is wider than a panel uses `panel_bytes`.
  __device__ __forceinline__ static Descriptor at(unsigned address, unsigned panel_bytes) {
    constexpr uint64_t kEightRows = 1024, kSwizzle128 = 1;
    const unsigned low = address % (1 << 18) / 16 | (MnMajor ? panel_bytes / 16 : 1) << 16;
    return {low | kEightRows / 16 << 32 | kSwizzle128 << 62};
  }

  // Shared addresses are below 2^18, so nothing carries out of the address's field.
  __device__ __forceinline__ Descriptor moved(unsigned bytes) const {
    return {bits >> 32 << 32 | (unsigned(bits) + bytes / 16)};
  }
};

// A thread's sums in wgmma's order, and their operand numbers.
#define ATTNHEAD_SUMS_4(i) "+f"(upper[i]), "+f"(upper[i + 1]), "+f"(lower[i]), "+f"(lower[i + 1])
#define ATTNHEAD_SUMS_16(i) \
  ATTNHEAD_SUMS_4(i), ATTNHEAD_SUMS_4(i + 2), ATTNHEAD_SUMS_4(i + 4), ATTNHEAD_SUMS_4(i + 6)
#define ATTNHEAD_SUMS_32(i) ATTNHEAD_SUMS_16(i), ATTNHEAD_SUMS_16(i + 8)
#define ATTNHEAD_SUMS_64(i) ATTNHEAD_SUMS_32(i), ATTNHEAD_SUMS_32(i + 16)
#define ATTNHEAD_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTNHEAD_LIST_32 \
  ATTNHEAD_LIST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTNHEAD_LIST_64                                                                         \
  ATTNHEAD_LIST_32                                                                               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// `rest` numbers the operands after the sums: A, B, whether to keep the sums, two scales of 1, and
// whether A (if it is in shared memory) and B are MN-major.
#define ATTNHEAD_WGMMA_AS(type, columns, count, rest, ...)                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" ATTNHEAD_LIST_##count "}, " rest ";"                             \
               : ATTNHEAD_SUMS_##count(0)                                            \
               : __VA_ARGS__                                                         \
               : "memory")
#define ATTNHEAD_WGMMA(columns, ...)                   \
  if constexpr (Columns == columns) {                  \
    if constexpr (std::is_same_v<T, Float16>) {        \
      ATTNHEAD_WGMMA_AS("f16", columns, __VA_ARGS__);  \
    } else {                                           \
      ATTNHEAD_WGMMA_AS("bf16", columns, __VA_ARGS__); \
    }                                                  \
  }

// Starts sums [64, Columns] = a [64, 16] @ b [16, Columns], or += with `Keep`. `upper` and `lower`
// point to a thread's sums in its two rows.
template <typename T, int Columns, bool Keep, bool AMnMajor, bool BMnMajor>
__device__ __forceinline__ void wgmma(float* upper, float* lower, Descriptor<AMnMajor> a,
                                      Descriptor<BMnMajor> b) {
  static_assert(Columns == 32 || Columns == 64 || Columns == 128);
#define ATTNHEAD_INPUTS "l"(a.bits), "l"(b.bits), "n"(+Keep), "n"(+AMnMajor), "n"(+BMnMajor)
  ATTNHEAD_WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20", ATTNHEAD_INPUTS)
  ATTNHEAD_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", ATTNHEAD_INPUTS)
  ATTNHEAD_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", ATTNHEAD_INPUTS)
#undef ATTNHEAD_INPUTS
}

// The same with `a` in registers, as mma.sync has it.
template <typename T, int Columns, bool Keep, bool BMnMajor>
__device__ __forceinline__ void wgmma(float* upper, float* lower, const Quad& a,
                                      Descriptor<BMnMajor> b) {
  static_assert(Columns == 64 || Columns == 128);
#define ATTNHEAD_INPUTS                                                                    \
  "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "l"(b.bits), "n"(+Keep), \
      "n"(+BMnMajor)
  ATTNHEAD_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", ATTNHEAD_INPUTS)
  ATTNHEAD_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", ATTNHEAD_INPUTS)
#undef ATTNHEAD_INPUTS
}

}  // namespace attnhead::cuda::ptx

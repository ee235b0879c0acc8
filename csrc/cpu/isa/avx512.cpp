// The kernels for AVX-512: 32 registers of 64 bytes.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/isa/prelude.h"

#ifdef ATTNHEAD_IMITATED_AVX512  // only by tests/imitate_avx512.sh
#include "imitated_avx512.h"
#else
ATTNHEAD_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
#endif

namespace attnhead::cpu {
namespace {

constexpr int kVectorBytes = 64;
constexpr int kBlockVectors = 4;

using Floats = Simd<float, 16>;
using Doubles = Simd<double, 8>;
using Halves = Simd<uint16_t, 16>;
using Bytes = Simd<int8_t, 16>;
using Longs = Simd<uint64_t, 8>;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline bool any_bit(Longs x) { return _mm512_test_epi64_mask((__m512i)x, (__m512i)x); }
// The unmasked forms of these make GCC 12 warn about its own header.
inline Longs multiply_low_halves(Longs a, Longs b) {
  return (Longs)_mm512_maskz_mul_epu32(0xff, (__m512i)a, (__m512i)b);
}
inline Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
inline Floats zero_extended(Halves x) {
  return (Floats)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
}
inline Floats from_int8(Bytes x) {
  const auto words = (Simd<int32_t, 16>)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)x);
  return __builtin_convertvector(words, Floats);
}
inline Floats from_float16(Halves bits) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits); }
inline Halves to_float16(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}

#define ATTNHEAD_SCALES_BY_POWERS
inline Floats above_floor(Floats x) {  // x - floor(x), and 0 for an infinite x
  return _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
inline Floats times_two_to_floor(Floats x, Floats exponent) {
  return _mm512_maskz_scalef_ps(0xffff, x, exponent);
}

// AVX512-BF16. In assembly, so that the compiler may not use it in the kernels for other
// processors.
#define ATTNHEAD_MULTIPLIES_PAIRS
#ifndef ATTNHEAD_IMITATED_AVX512
inline Floats multiply_add_pairs(Floats a, Floats b, Floats c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
inline Floats rounded_in_a_row(Floats first, Floats second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}
#endif
inline Floats rounded_pairs(Floats low, Floats high) {
  constexpr Simd<uint16_t, 32> kInTurn{0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                       21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                       11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return (Floats)_mm512_permutexvar_epi16((__m512i)kInTurn, (__m512i)rounded_in_a_row(low, high));
}

}  // namespace
}  // namespace attnhead::cpu

#include "cpu/isa/kernels.h"

ATTNHEAD_END_TARGET

const attnhead::cpu::Kernels attnhead::cpu::kAvx512Kernels = kKernels<false>;
const attnhead::cpu::Kernels attnhead::cpu::kAvx512Bf16Kernels = kKernels<true>;
#endif

// The kernels for AVX2: 16 registers of 32 bytes.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/isa/prelude.h"

ATTNHEAD_BEGIN_TARGET("avx2,fma,f16c")

namespace attnhead::cpu {
namespace {

constexpr int kVectorBytes = 32;
constexpr int kBlockVectors = 2;

using Floats = Simd<float, 8>;
using Doubles = Simd<double, 4>;
using Halves = Simd<uint16_t, 8>;
using Bytes = Simd<int8_t, 8>;
using Longs = Simd<uint64_t, 4>;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline bool any_bit(Longs x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }
inline Longs multiply_low_halves(Longs a, Longs b) {
  return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats zero_extended(Halves x) { return (Floats)_mm256_cvtepu16_epi32((__m128i)x); }
inline Floats from_int8(Bytes x) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)));
}
inline Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
inline Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace
}  // namespace attnhead::cpu

#include "cpu/isa/kernels.h"

ATTNHEAD_END_TARGET

const attnhead::cpu::Kernels attnhead::cpu::kAvx2Kernels = kKernels<false>;
#endif

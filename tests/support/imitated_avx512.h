// The AVX-512 intrinsics of csrc/cpu/isa/avx512.cpp, for processors without them. SIMDe imitates
// most. The others follow Intel's description of each instruction, for the arguments that we use.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/test.h>

#include <cmath>
#include <cstring>

namespace imitated {
namespace {

template <typename Function>
simde__m512 by_lane(simde__m512 a, simde__m512 b, Function function) {
  for (int lane = 0; lane < 16; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

// Rounds to nearest even. Subnormal inputs count as zero, and NaN stays NaN.
inline uint16_t to_bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  if (std::isnan(x)) return bits >> 16 | 0x40;
  if (std::fpclassify(x) == FP_SUBNORMAL) return bits >> 16 & 0x8000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline simde__m256i to_float16(simde__m512 x) {
  const auto* halves = reinterpret_cast<const __m256*>(&x);
  return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(halves[0], _MM_FROUND_TO_NEAREST_INT));
}

inline simde__m512i sign_extended(simde__m128i x) {
  const __m256i halves[] = {_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))};
  simde__m512i words;
  std::memcpy(&words, halves, sizeof words);
  return words;
}

inline float above_floor(float x, float) { return std::isinf(x) ? 0 : x - std::floor(x); }

inline float times_two_to_floor(float x, float exponent) {
  if (std::isnan(exponent)) return exponent;
  return std::ldexp(x, int(std::floor(std::fmin(std::fmax(exponent, -999), 999))));
}

}  // namespace
}  // namespace imitated

// All their masks are full.
#define _mm512_maskz_cvtepu16_epi32(all, x) simde_mm512_cvtepu16_epi32(x)
#define _mm512_maskz_cvtepi8_epi32(all, x) imitated::sign_extended(x)
#define _mm512_maskz_cvtph_ps(all, x) simde_mm512_cvtph_ps(x)
#define _mm512_maskz_cvtps_ph(all, x, to_nearest) imitated::to_float16(x)
#define _mm512_maskz_reduce_ps(all, x, down) imitated::by_lane(x, x, imitated::above_floor)
#define _mm512_maskz_scalef_ps(all, x, y) imitated::by_lane(x, y, imitated::times_two_to_floor)

// The two that avx512.cpp has in assembly.
namespace attnhead::cpu {
namespace {

inline simde__m512 multiply_add_pairs(simde__m512 a, simde__m512 b, simde__m512 c) {
  return simde_mm512_dpbf16_ps(c, (simde__m512bh)a, (simde__m512bh)b);
}

inline simde__m512 rounded_in_a_row(simde__m512 first, simde__m512 second) {
  Simd<uint16_t, 32> rounded;
  for (int lane = 0; lane < 16; ++lane) {
    rounded[lane] = imitated::to_bfloat16(first[lane]);
    rounded[16 + lane] = imitated::to_bfloat16(second[lane]);
  }
  return (simde__m512)rounded;
}

}  // namespace
}  // namespace attnhead::cpu

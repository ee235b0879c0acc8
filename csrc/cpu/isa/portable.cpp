// The kernels for the 16-byte vectors that every processor has: SSE2 on x86-64, NEON on aarch64.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/isa/prelude.h"

namespace attnhead::cpu {
namespace {

constexpr int kVectorBytes = 16;

using Floats = Simd<float, 4>;
using Doubles = Simd<double, 2>;
using Halves = Simd<uint16_t, 4>;
using Bytes = Simd<int8_t, 4>;
using Longs = Simd<uint64_t, 2>;

inline bool any_bit(Longs x) { return x[0] | x[1]; }
inline Longs multiply_low_halves(Longs a, Longs b) { return (a & 0xffffffff) * (b & 0xffffffff); }
inline Floats zero_extended(Halves x) {
  return (Floats) __builtin_convertvector(x, Simd<uint32_t, 4>);
}
inline Floats from_int8(Bytes x) {
  const auto shorts = __builtin_convertvector(x, Simd<int16_t, 4>);
  return __builtin_convertvector(__builtin_convertvector(shorts, Simd<int32_t, 4>), Floats);
}

#ifdef __aarch64__

constexpr int kBlockVectors = 4;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
inline Floats from_float16(Halves bits) { return vcvt_f32_f16((float16x4_t)bits); }
inline Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32(x); }

#else

constexpr int kBlockVectors = 2;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

using Words = Simd<int32_t, 4>;
constexpr int32_t kExponentGap = (127 - 15) << 23;  // between the two formats' biases

inline Floats from_float16(Halves bits) {
  const Words wide = __builtin_convertvector(bits, Words);
  const Words magnitude = wide & 0x7fff;
  const Words normal = (magnitude << 13) + kExponentGap;
  const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  const Floats x = (Floats)(magnitude < 0x7c00 ? finite : normal | 0x7f800000);
  return wide == magnitude ? x : -x;
}

inline Halves to_float16(Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  const Floats size = (Floats)magnitude;
  const Words normal = (magnitude - kExponentGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Beside 0.5 a float's last bit is worth 2^-24, so the sum rounds as a subnormal must.
  const Words subnormal = (Words)(size + 0.5f) & 0xffff;
  Words bits = size < 0x1p-14f ? subnormal : normal;
  bits = size >= 0x1p16f ? 0x7c00 : bits;
  bits = size != size ? 0x7e00 : bits;
  return __builtin_convertvector(bits | (((Words)x >> 16) & 0x8000), Halves);
}

#endif

}  // namespace
}  // namespace attnhead::cpu

#include "cpu/isa/kernels.h"

const attnhead::cpu::Kernels attnhead::cpu::kPortableKernels = kKernels<false>;

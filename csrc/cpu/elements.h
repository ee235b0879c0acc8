// Reading and writing one register of the caller's elements, at any stride and alignment.
#pragma once

#include "cpu/vector.h"

namespace attnhead::cpu {
namespace {

// Each dtype's stored form, and the conversions between a register of that and of A.
template <typename A, typename T>
struct Plain {
  using Stored = T;
  using Register = Simd<T, kLanes<A>>;
  static Vector<A> widen(Register x) { return __builtin_convertvector(x, Vector<A>); }
  static Register narrow(Vector<A> x) { return __builtin_convertvector(x, Register); }
};

template <typename A>
struct Boolean : Plain<A, uint8_t> {
  // In steps, because GCC converts bytes straight to floats one lane at a time.
  static Vector<A> widen(Simd<uint8_t, kLanes<A>> x) {
    const auto shorts = __builtin_convertvector(x, Simd<int16_t, kLanes<A>>);
    const auto words = __builtin_convertvector(shorts, Simd<int32_t, kLanes<A>>);
    return __builtin_convertvector(words, Vector<A>);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static Floats widen(Halves x) { return from_float16(x); }
  static Halves narrow(Floats x) { return to_float16(x); }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Bits = Simd<uint32_t, kLanes<float>>;
  static Floats widen(Halves x) { return (Floats)(__builtin_convertvector(x, Bits) << 16); }
  static Halves narrow(Floats x) {
    const Bits nearest_even = ((Bits)x + 0x7fff + (((Bits)x >> 16) & 1)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves);
  }
};

// Calls `action` with the format of `dtype`, which must not be wider than A.
template <typename A, typename Action>
ATTNHEAD_INLINE void with_format(DType dtype, Action action) {
  if (dtype == DType::kBool) return action(Boolean<A>{});
  if (dtype == DType::kFloat32) return action(Plain<A, float>{});
  if constexpr (std::is_same_v<A, double>) {
    action(Plain<A, double>{});
  } else if (dtype == DType::kFloat16) {
    action(Float16{});
  } else {
    action(BFloat16{});
  }
}

// The first `count` lanes come from memory, and the others are zero.
template <typename A, typename Format>
ATTNHEAD_INLINE Vector<A> load(const char* source, int64_t stride, int count) {
  using Stored = typename Format::Stored;
  Simd<Stored, kLanes<A>> stored;
  if (count >= kLanes<A> && stride == sizeof(Stored)) {
    std::memcpy(&stored, source, sizeof stored);
  } else {
    Stored lanes[kLanes<A>] = {};
    for (int lane = 0; lane < count && lane < kLanes<A>; ++lane) {
      std::memcpy(lanes + lane, source + lane * stride, sizeof(Stored));
    }
    std::memcpy(&stored, lanes, sizeof stored);
  }
  return Format::widen(stored);
}

// Writes the first `count` lanes, or adds them to what is there.
template <typename A, typename Format>
ATTNHEAD_INLINE void store(Vector<A> x, char* target, int64_t stride, int count, bool accumulate) {
  using Stored = typename Format::Stored;
  const auto stored = Format::narrow(accumulate ? x + load<A, Format>(target, stride, count) : x);
  if (count >= kLanes<A> && stride == sizeof(Stored)) {
    std::memcpy(target, &stored, sizeof stored);
  } else {
    Stored lanes[kLanes<A>];
    std::memcpy(lanes, &stored, sizeof stored);
    for (int lane = 0; lane < count && lane < kLanes<A>; ++lane) {
      std::memcpy(target + lane * stride, lanes + lane, sizeof(Stored));
    }
  }
}

}  // namespace
}  // namespace attnhead::cpu

// Reading and writing one register of the caller's elements, at any stride and alignment.
#pragma once

#include "cpu/simd/vector.h"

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

// Only pages of K and V hold these, so `with_format` leaves it out.
template <typename A>
struct Int8 : Plain<A, int8_t> {};
template <>
struct Int8<float> {
  using Stored = int8_t;
  static Floats widen(Bytes x) { return from_int8(x); }
};

struct Float16 {
  using Stored = uint16_t;
  static Floats widen(Halves x) { return from_float16(x); }
  static Halves narrow(Floats x) { return to_float16(x); }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Bits = Simd<uint32_t, kLanes<float>>;
  static Floats widen(Halves x) { return (Floats)((Bits)zero_extended(x) << 16); }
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

// The elements that one register covers: its first `count` lanes, or all of them.
struct Run {
  char* address;
  int64_t stride;
  int count;
};

// Lanes past the run's end are zero.
template <typename A, typename Format>
ATTNHEAD_INLINE Vector<A> load(Run run) {
  using Stored = typename Format::Stored;
  Simd<Stored, kLanes<A>> stored;
  if (run.count >= kLanes<A> && run.stride == sizeof(Stored)) {
    std::memcpy(&stored, run.address, sizeof stored);
  } else {
    Stored lanes[kLanes<A>] = {};
    for (int lane = 0; lane < run.count && lane < kLanes<A>; ++lane) {
      std::memcpy(lanes + lane, run.address + lane * run.stride, sizeof(Stored));
    }
    std::memcpy(&stored, lanes, sizeof stored);
  }
  return Format::widen(stored);
}

template <typename A, typename Format>
ATTNHEAD_INLINE void store(Vector<A> x, Run run) {
  using Stored = typename Format::Stored;
  const auto stored = Format::narrow(x);
  if (run.count >= kLanes<A> && run.stride == sizeof(Stored)) {
    std::memcpy(run.address, &stored, sizeof stored);
  } else {
    Stored lanes[kLanes<A>];
    std::memcpy(lanes, &stored, sizeof stored);
    for (int lane = 0; lane < run.count && lane < kLanes<A>; ++lane) {
      std::memcpy(run.address + lane * run.stride, lanes + lane, sizeof(Stored));
    }
  }
}

}  // namespace
}  // namespace attnhead::cpu

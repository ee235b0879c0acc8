// A register's 32 lanes. Each holds any value in its low bits.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "fault.h"

namespace emulator {

constexpr int kWarpSize = 32;

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

struct alignas(64) Register : std::array<uint64_t, kWarpSize> {};

// Memory and registers that nothing has written hold this byte: NaN in every float format.
constexpr uint8_t kPoison = 0xff;

template <typename T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, bool>)
    return bits & 1;
  else if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(uint32_t(bits));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(bits);
  else
    return T(bits);
}

// Signed integers are sign-extended, as PTX does for a register wider than the instruction.
template <typename T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<uint32_t>(value);
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<uint64_t>(value);
  else
    return uint64_t(value);
}

// A fault that one lane caused.
struct LaneFault : Fault {
  LaneFault(const Fault& fault, int lane) : Fault(fault), lane(lane) {}
  int lane;
};

template <typename Action>
void for_each_lane(LaneMask lanes, Action action) {
  try {
    for (; lanes; lanes &= lanes - 1) action(std::countr_zero(lanes));
  } catch (const Fault& fault) {
    throw LaneFault(fault, std::countr_zero(lanes));
  }
}

}  // namespace emulator

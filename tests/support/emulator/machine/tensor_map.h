// The emulator's own encoding of the 128 opaque bytes that describe a tensor to TMA.
#pragma once

#include <cstdint>

namespace emulator {

// Dimensions are listed innermost first.
struct TensorMap {
  static constexpr int kLargestRank = 5;
  static constexpr uint32_t kMagic = 0x70616d74;

  uint32_t magic;
  uint8_t rank, swizzle;  // a swizzle of 16 bytes is none
  uint64_t base;
  uint64_t sizes[kLargestRank], strides[kLargestRank];  // strides[0] is the element's size
  uint32_t box[kLargestRank];
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace emulator

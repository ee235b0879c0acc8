// The two 16-bit float formats, by way of the CUDA toolkit's own host conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

namespace emulator {

struct HalfFormat {
  bool is_bfloat;

  // "f16" or "bf16", with or without "x2".
  static HalfFormat named(std::string_view type) { return {type.front() == 'b'}; }

  float widen(uint16_t bits) const {
    return is_bfloat ? std::bit_cast<float>(uint32_t{bits} << 16) : kFloat16Values[bits];
  }

  uint16_t round(float x) const {
    return is_bfloat ? __nv_bfloat16_raw(__float2bfloat16_rn(x)).x
                     : __half_raw(__float2half_rn(x)).x;
  }

 private:
  static inline const std::vector<float> kFloat16Values = [] {
    std::vector<float> values;
    for (unsigned bits = 0; bits <= 0xffff; ++bits)
      values.push_back(__half2float(__half_raw{uint16_t(bits)}));
    return values;
  }();
};

}  // namespace emulator

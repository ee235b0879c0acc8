// Arithmetic that only floats have. Approximate forms are computed to full precision.
#include <cmath>

#include "instructions/lanewise.h"
#include "instructions/types.h"

namespace emulator {
namespace {

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

// The product of two floats is exact in double, so the sum's error can be recovered exactly.
float fma_rounding_down(float a, float b, float c) {
  const double product = double{a} * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  const float nearest = sum;
  return nearest > sum || (nearest == sum && error < 0) ? std::nextafter(nearest, -INFINITY)
                                                        : nearest;
}

void fused_multiply_add(Decoder& d) {
  if (d.take("rm")) {
    d.require({"f32"});
    return lanewise<float, float, float, float>(d, fma_rounding_down);
  }
  d.require({"rn"});
  with_float_type(d, [&]<typename T>(T) {
    lanewise<T, T, T, T>(d, [](T a, T b, T c) { return std::fma(a, b, c); });
  });
}

void reciprocal(Decoder& d) {
  d.take("approx") ? d.require({"ftz"}) : d.require({"rn"});
  with_float_type(d, [&]<typename T>(T) { lanewise<T, T>(d, [](T x) { return 1 / x; }); });
}

// The sign comes from the first operand.
void copy_sign(Decoder& d) {
  with_float_type(d, [&]<typename T>(T) {
    lanewise<T, T, T>(d, [](T sign, T size) { return std::copysign(size, sign); });
  });
}

void power_of_two(Decoder& d) {
  d.require({"approx", "f32"});
  lanewise<float, float>(
      d, [flush = d.take("ftz")](float x) { return flush ? flushed(std::exp2(x)) : std::exp2(x); });
}

const Opcodes kOpcodes{{"fma", fused_multiply_add},
                       {"rcp", reciprocal},
                       {"ex2", power_of_two},
                       {"copysign", copy_sign}};

}  // namespace
}  // namespace emulator

// Moves and conversions.
#include <algorithm>
#include <cmath>

#include "instructions/half.h"
#include "instructions/lanewise.h"
#include "instructions/types.h"

namespace emulator {
namespace {

void copy(Decoder& d) { lanewise<uint64_t, uint64_t>(d, std::identity{}); }

// mov.b32 and mov.b64 also join and split halves, the first being the low one.
void move(Decoder& d) {
  const std::string_view type = take_type(d);
  if (!d.is_list(0) && !d.is_list(1)) return copy(d);
  if (type != "b32" && type != "b64") d.refuse();
  const int width = type == "b32" ? 16 : 32;
  const uint64_t mask = (uint64_t{1} << width) - 1;
  if (d.is_list(1)) {
    const std::vector<Slot> halves = d.slots(1, 2);
    return lanewise<uint64_t, uint64_t, uint64_t>(
        d, d.slot(0), {halves[0], halves[1]},
        [=](uint64_t low, uint64_t high) { return (high & mask) << width | (low & mask); });
  }
  for (int shift = 0; const Slot half : d.slots(0, 2)) {
    lanewise<uint64_t, uint64_t>(d, half, {d.slot(1)},
                                 [=](uint64_t x) { return x >> shift & mask; });
    shift += width;
  }
}

// A global address is its own generic one. Of the other spaces, only parameters have any here.
void convert_address(Decoder& d) {
  if (d.take("param")) {
    d.require({"u64"});
    return lanewise<uint64_t, uint64_t>(d, [](uint64_t x) { return x + kGenericParameterStart; });
  }
  d.take("to");
  d.require({"global", "u64"});
  copy(d);
}

bool is_half(std::string_view type) { return type.starts_with("f16") || type.starts_with("bf16"); }

void convert_to_half(Decoder& d, std::string_view to) {
  d.require({"rn"});
  const HalfFormat format = HalfFormat::named(to);
  if (!to.ends_with("x2"))
    return lanewise<uint16_t, float>(d, [=](float x) { return format.round(x); });
  lanewise<uint32_t, float, float>(d, [=](float high, float low) {
    return uint32_t{format.round(high)} << 16 | format.round(low);
  });
}

void convert(Decoder& d) {
  const std::string_view to = take_type(d), from = take_type(d);
  if (is_half(to) && from == "f32") return convert_to_half(d, to);
  if (to == "f32" && (from == "f16" || from == "bf16")) {
    const HalfFormat format = HalfFormat::named(from);
    return lanewise<float, uint16_t>(d, [=](uint16_t x) { return format.widen(x); });
  }
  if (to == "f32" && from == "f32") {
    if (d.take("rni")) return lanewise<float, float>(d, [](float x) { return std::nearbyint(x); });
    d.require({"sat"});
    return lanewise<float, float>(d, [](float x) { return x > 0 ? std::min(x, 1.0f) : 0; });
  }

  bool known = false;
  const auto cast_to = [&]<typename To>(To) {
    const auto cast = [&]<typename From>(From) { lanewise<To, From>(d, std::identity{}); };
    known = as_integer_or_byte(from, cast);
    if constexpr (std::is_floating_point_v<To>) {
      d.take("rn");
      known = known || as_float(from, cast);
    }
  };
  if (!as_integer_or_byte(to, cast_to)) as_float(to, cast_to);
  if (!known) d.refuse();
}

const Opcodes kOpcodes{{"mov", move}, {"cvta", convert_address}, {"cvt", convert}};

}  // namespace
}  // namespace emulator

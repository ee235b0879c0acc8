// Arithmetic that both integers and floats have. Signed overflow wraps: the build passes -fwrapv.
#include <algorithm>
#include <cmath>

#include "instructions/lanewise.h"
#include "instructions/types.h"

namespace emulator {
namespace {

template <typename T>
constexpr bool kIsFloat = std::is_floating_point_v<T>;

// An integer of twice T's width.
template <typename T>
using Wide =
    std::conditional_t<std::is_signed_v<T>, std::conditional_t<sizeof(T) == 8, __int128, int64_t>,
                       std::conditional_t<sizeof(T) == 8, unsigned __int128, uint64_t>>;

template <typename Function>
void unary(Decoder& d, Function function) {
  with_number_type(d, [&]<typename T>(T) { lanewise<T, T>(d, function); });
}

template <typename Function>
void binary(Decoder& d, Function function) {
  with_number_type(d, [&]<typename T>(T) { lanewise<T, T, T>(d, function); });
}

// ptxas may fuse a float add or mul that lacks .rn. Here each is rounded.
template <typename Function>
void rounded_binary(Decoder& d, Function function) {
  d.take("rn");
  binary(d, function);
}

// mul and mad on integers.
void multiply_integers(Decoder& d, std::string_view part, bool with_addend) {
  with_integer_type(d, [&]<typename T>(T) {
    const auto emit = [&]<typename Out>(Out, auto product) {
      if (!with_addend) return lanewise<Out, T, T>(d, product);
      lanewise<Out, T, T, Out>(d, [=](T a, T b, Out c) { return product(a, b) + c; });
    };
    if (part == "lo") return emit(T{}, [](T a, T b) { return T(a * b); });
    if (part == "hi") return emit(T{}, [](T a, T b) { return T(Wide<T>(a) * b >> 8 * sizeof(T)); });
    emit(uint64_t{}, [](T a, T b) { return uint64_t(Wide<T>(a) * b); });
  });
}

void multiply(Decoder& d) {
  const std::string_view part = d.take_any({"lo", "hi", "wide"});
  part.empty() ? rounded_binary(d, std::multiplies{}) : multiply_integers(d, part, false);
}

void multiply_add(Decoder& d) {
  const std::string_view part = d.take_any({"lo", "hi", "wide"});
  part.empty() ? d.refuse() : multiply_integers(d, part, true);
}

// Integer division by zero does not trap on a GPU. It gives some value.
template <typename T>
T quotient(T a, T b) {
  if constexpr (kIsFloat<T>)
    return a / b;
  else
    return b == 0 ? T(-1) : T(Wide<T>(a) / b);
}

void divide(Decoder& d) {
  d.take_any({"rn", "full", "approx"});
  binary(d, [](auto a, auto b) { return quotient(a, b); });
}

void remainder(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<T, T, T>(d, [](T a, T b) { return a - quotient(a, b) * b; });
  });
}

// Of a NaN and a number, min and max give the number.
const Opcodes kOpcodes{
    {"add", [](Decoder& d) { rounded_binary(d, std::plus{}); }},
    {"sub", [](Decoder& d) { rounded_binary(d, std::minus{}); }},
    {"mul", multiply},
    {"mad", multiply_add},
    {"div", divide},
    {"rem", remainder},
    {"neg", [](Decoder& d) { unary(d, std::negate{}); }},
    {"abs", [](Decoder& d) { unary(d, [](auto a) { return a > 0 ? a : 0 - a; }); }},
    {"min", [](Decoder& d) { binary(d, [](auto a, auto b) { return a < b || b != b ? a : b; }); }},
    {"max", [](Decoder& d) { binary(d, [](auto a, auto b) { return a > b || b != b ? a : b; }); }},
};

}  // namespace
}  // namespace emulator

// Logic, shifts and bit fields.
#include <algorithm>
#include <bit>

#include "instructions/lanewise.h"
#include "instructions/types.h"

namespace emulator {
namespace {

template <typename Function>
void logic(Decoder& d, Function function) {
  if (d.take("pred")) return lanewise<bool, bool, bool>(d, function);
  with_integer_type(d, [&]<typename T>(T) { lanewise<T, T, T>(d, function); });
}

void invert(Decoder& d) {
  if (d.take("pred")) return lanewise<bool, bool>(d, std::logical_not{});
  with_integer_type(d, [&]<typename T>(T) { lanewise<T, T>(d, std::bit_not{}); });
}

// Shifts of the type's width or more move every bit out.
template <typename T>
T shifted_left(T x, uint32_t count) {
  return count < 8 * sizeof(T) ? T(uint64_t(x) << count) : 0;
}

template <typename T>
T shifted_right(T x, uint32_t count) {
  return count < 8 * sizeof(T) ? x >> count : (x < 0 ? -1 : 0);
}

void shift_left(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<T, T, uint32_t>(d, [](T x, uint32_t count) { return shifted_left(x, count); });
  });
}

void shift_right(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<T, T, uint32_t>(d, [](T x, uint32_t count) { return shifted_right(x, count); });
  });
}

// A signed field is extended from its top bit.
void extract_field(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<T, T, uint8_t, uint8_t>(d, [](T x, uint8_t start, uint8_t length) {
      const uint32_t spare = std::max<int>(8 * sizeof(T) - length, 0);
      return shifted_right(shifted_left(shifted_right(x, start), spare), spare);
    });
  });
}

void insert_field(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<T, T, T, uint8_t, uint8_t>(d, [](T field, T base, uint8_t start, uint8_t length) {
      const T mask = shifted_left<T>(~shifted_left<T>(-1, length), start);
      return (base & ~mask) | (shifted_left(field, start) & mask);
    });
  });
}

void count_ones(Decoder& d) {
  with_integer_type(d, [&]<typename T>(T) {
    lanewise<uint32_t, T>(d, [](T x) { return std::popcount(std::make_unsigned_t<T>(x)); });
  });
}

// Each digit of the selector picks one of the 8 bytes, or with its top bit that byte's sign.
void permute_bytes(Decoder& d) {
  d.require({"b32"});
  lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [](uint64_t low, uint64_t high, uint32_t selector) {
        uint32_t result = 0;
        for (int byte = 0; byte < 4; ++byte, selector >>= 4) {
          const int8_t picked = (high << 32 | low) >> 8 * (selector & 7);
          result |= uint32_t(uint8_t(selector & 8 ? picked >> 7 : picked)) << 8 * byte;
        }
        return result;
      });
}

const Opcodes kOpcodes{
    {"and", [](Decoder& d) { logic(d, std::bit_and{}); }},
    {"or", [](Decoder& d) { logic(d, std::bit_or{}); }},
    {"xor", [](Decoder& d) { logic(d, std::bit_xor{}); }},
    {"not", invert},
    {"shl", shift_left},
    {"shr", shift_right},
    {"bfe", extract_field},
    {"bfi", insert_field},
    {"popc", count_ones},
    {"prmt", permute_bytes},
};

}  // namespace
}  // namespace emulator

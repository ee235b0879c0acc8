// From a type modifier to a C++ type. Each function calls `action` with a value of that type, and
// returns whether the name was of its kind.
#pragma once

#include "instructions/decoder.h"

namespace emulator {

inline std::string_view take_type(Decoder& decoder) {
  const std::string_view type =
      decoder.take_any({"pred", "b8", "u8", "s8", "b16", "u16", "s16", "b32", "u32", "s32", "b64",
                        "u64", "s64", "f16", "bf16", "f16x2", "bf16x2", "f32", "f64"});
  if (type.empty()) decoder.refuse();
  return type;
}

template <typename Action>
bool as_integer(std::string_view type, Action action) {
  if (type == "s16") return action(int16_t{}), true;
  if (type == "s32") return action(int32_t{}), true;
  if (type == "s64") return action(int64_t{}), true;
  if (type == "u16" || type == "b16") return action(uint16_t{}), true;
  if (type == "u32" || type == "b32") return action(uint32_t{}), true;
  if (type == "u64" || type == "b64") return action(uint64_t{}), true;
  return false;
}

// Only loads, stores and conversions have 8-bit forms.
template <typename Action>
bool as_integer_or_byte(std::string_view type, Action action) {
  if (type == "s8") return action(int8_t{}), true;
  if (type == "u8" || type == "b8") return action(uint8_t{}), true;
  return as_integer(type, action);
}

template <typename Action>
bool as_float(std::string_view type, Action action) {
  if (type == "f32") return action(float{}), true;
  if (type == "f64") return action(double{}), true;
  return false;
}

template <typename Action>
void with_integer_type(Decoder& decoder, Action action) {
  if (!as_integer(take_type(decoder), action)) decoder.refuse();
}

template <typename Action>
void with_float_type(Decoder& decoder, Action action) {
  if (!as_float(take_type(decoder), action)) decoder.refuse();
}

template <typename Action>
void with_number_type(Decoder& decoder, Action action) {
  const std::string_view type = take_type(decoder);
  if (!as_integer(type, action) && !as_float(type, action)) decoder.refuse();
}

}  // namespace emulator

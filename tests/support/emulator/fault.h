#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace emulator {

// Something that a GPU would trap on or leave undefined, or that the emulator does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  throw Fault(join(parts...));
}

}  // namespace emulator

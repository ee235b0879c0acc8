// The host memory that kernels may touch: the spans of the tensors passed to the current call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "fault.h"

namespace emulator {

struct Span {
  uint64_t begin, end;

  bool holds(uint64_t address, size_t size) const {
    return begin <= address && address < end && size <= end - address;
  }
};

inline void require_aligned(const char* space, uint64_t address, size_t size) {
  if (address & (size - 1)) {
    fail("misaligned ", size, "-byte access to ", space, " memory at 0x", std::hex, address);
  }
}

class GlobalMemory {
 public:
  void add(Span span) {
    const auto has_it = [&](Span x) { return x.begin <= span.begin && span.end <= x.end; };
    if (std::ranges::none_of(spans_, has_it)) spans_.push_back(span);
  }
  void clear() { spans_.clear(); }

  char* locate(uint64_t address, size_t size) const {
    require_aligned("global", address, size);
    return locate_bytes(address, size);
  }

  char* locate_bytes(uint64_t address, size_t size) const {
    for (const Span& span : spans_) {
      if (span.holds(address, size)) return reinterpret_cast<char*>(address);
    }
    fail("out-of-bounds ", size, "-byte access to global memory at 0x", std::hex, address);
  }

 private:
  std::vector<Span> spans_;
};

inline GlobalMemory& global_memory() {
  static GlobalMemory memory;
  return memory;
}

}  // namespace emulator

// One block's shared memory.
#pragma once

#include <algorithm>
#include <vector>

#include "machine/global_memory.h"
#include "machine/lanes.h"
#include "ptx/syntax.h"

namespace emulator {

class SharedMemory {
 public:
  SharedMemory(size_t static_bytes, size_t dynamic_bytes)
      : static_bytes_(static_bytes), bytes_(kDynamicSharedStart + dynamic_bytes) {}

  void poison() {
    std::fill_n(bytes_.begin(), static_bytes_, kPoison);
    std::fill(bytes_.begin() + kDynamicSharedStart, bytes_.end(), kPoison);
  }

  // Shared addresses are 32 bits wide, whatever register holds them.
  char* locate(uint32_t address, size_t size) {
    require_aligned("shared", address, size);
    if (address + size > (address < kDynamicSharedStart ? static_bytes_ : bytes_.size())) {
      fail("out-of-bounds ", size, "-byte access to shared memory at 0x", std::hex, address);
    }
    return bytes_.data() + address;
  }

 private:
  const size_t static_bytes_;
  std::vector<char> bytes_;
};

}  // namespace emulator

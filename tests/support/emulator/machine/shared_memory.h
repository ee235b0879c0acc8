// One block's shared memory. Addresses are 32 bits wide, whatever register holds them.
#pragma once

#include <cstring>

#include "machine/global_memory.h"
#include "machine/lanes.h"
#include "machine/race_detector.h"
#include "ptx/syntax.h"

namespace emulator {

// Address bits from 7 up are XORed into those from 4 up. A width of 16 bytes changes nothing.
inline uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ (address >> 3 & (width - 16));
}

class SharedMemory {
 public:
  SharedMemory(size_t static_bytes, size_t dynamic_bytes)
      : spans_{{kDynamicSharedStart, kDynamicSharedStart + dynamic_bytes},
               {kStaticSharedEnd - static_bytes, kStaticSharedEnd}} {}

  void poison() {
    for (const Span span : spans_) std::memset(&bytes_[span.begin], kPoison, span.end - span.begin);
    races_.clear();
  }

  const char* read(const Actor& actor, uint32_t address, size_t size, Access access = {}) {
    const char* source = locate(address, size);
    races_.record(actor, access, address, size);
    return source;
  }

  void write(const Actor& actor, uint32_t address, const void* data, size_t size) {
    char* target = locate(address, size);
    races_.record(actor, {.writes = true}, address, size, std::memcmp(target, data, size) == 0);
    std::memcpy(target, data, size);
  }

  // Reading a cell by TMA or wgmma. The data cannot change before the end without a report.
  const char* start_async_read(const Actor& actor, uint32_t address, uint8_t swizzle) {
    return read(actor, address, kCellBytes,
                {.in_flight = true, .async_proxy = true, .swizzle = swizzle});
  }
  void finish_async_read(const Actor& actor, uint32_t address) {
    races_.finish(actor.id, actor, false, address, kCellBytes);
  }

  // Writing by cp.async, or with a `swizzle` by TMA. The data lands only at the end.
  void start_async_write(const Actor& actor, uint32_t address, size_t size, uint8_t swizzle = 0) {
    locate(address, size);
    races_.record(actor, {true, true, swizzle != 0, swizzle}, address, size);
  }
  char* finish_async_write(int issuer, const Actor& finisher, uint32_t address, size_t size) {
    races_.finish(issuer, finisher, true, address, size);
    return locate(address, size);
  }

 private:
  char* locate(uint32_t address, size_t size) {
    require_aligned("shared", address, size);
    if (!spans_[0].holds(address, size) && !spans_[1].holds(address, size)) {
      fail("out-of-bounds ", size, "-byte access to shared memory at 0x", std::hex, address);
    }
    return &bytes_[address];
  }

  const Span spans_[2];
  std::vector<char> bytes_ = std::vector<char>(kStaticSharedEnd);
  RaceDetector races_{kStaticSharedEnd};
};

}  // namespace emulator

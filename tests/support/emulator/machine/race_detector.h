// Finds accesses to shared memory that no barrier, wait or fence puts in order. It compares clocks,
// so a race is found whether or not this run's order of warps made it do harm.
#pragma once

#include <vector>

#include "machine/clock.h"

namespace emulator {

// Shared memory is followed in cells. No single access is wider than one.
constexpr uint32_t kCellBytes = 16;

struct Access {
  bool writes = false;
  bool in_flight = false;    // it goes on until a wait ends it
  bool async_proxy = false;  // by TMA or wgmma
  uint8_t swizzle = 0;       // the layout that those assume, in bytes
};

class RaceDetector {
 public:
  explicit RaceDetector(size_t bytes) : cells_(bytes / kCellBytes) {}

  void clear();

  // Several warps may store the same value, which Triton does.
  void record(const Actor& actor, Access access, uint32_t address, size_t size,
              bool same_value = false);

  // Ends an access in flight. It then counts as what `finisher` does now.
  void finish(int issuer, const Actor& finisher, bool writes, uint32_t address, size_t size);

 private:
  struct Record : Access {
    uint8_t actor;
    uint16_t bytes;  // one bit for each of the cell's
    uint32_t epoch;
    int line;
  };

  static void check(const Record& earlier, const Record& now, const Clock& clock, bool same_value);

  // For each cell, the last write of each byte and each actor's reads since.
  std::vector<std::vector<Record>> cells_;
  std::vector<uint32_t> used_cells_;
};

}  // namespace emulator

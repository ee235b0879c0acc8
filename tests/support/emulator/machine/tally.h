// Counts of what a launch did. They show where a GPU would lose time; they are not timings.
#pragma once

#include <unordered_map>

#include "machine/lanes.h"

namespace emulator {

struct Counts {
  uint64_t shared_passes = 0;        // of up to 128 bytes each, were there no conflicts
  uint64_t bank_conflicts = 0;       // the further passes that conflicts cost
  uint64_t global_bytes = 0;         // the 32-byte sectors that each instruction touches, in bytes
  uint64_t fewest_global_bytes = 0;  // each byte that was read, once, and each that was written
  uint64_t narrow_global_loads = 0;  // instructions that load under 16 bytes a thread
  uint64_t tensor_core_operations = 0;  // two for each multiply-add
};

class Tally {
 public:
  explicit Tally(bool enabled) : enabled_(enabled) {}

  // One instruction, in which each of `lanes` touches `size` bytes at its address.
  void shared(const Register& addresses, LaneMask lanes, size_t size);
  void global(const Register& addresses, LaneMask lanes, size_t size, bool writes);

  // A row of a TMA box.
  void global_run(uint64_t address, size_t size, bool writes);

  void product(uint64_t rows, uint64_t columns, uint64_t depth) {
    counts_.tensor_core_operations += 2 * rows * columns * depth;
  }

  void add(const Tally& other);
  Counts counts() const;

 private:
  const bool enabled_;
  Counts counts_;
  std::unordered_map<uint64_t, uint32_t> touched_[2];  // read, written: a bit for a sector's byte
};

}  // namespace emulator

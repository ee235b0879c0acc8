// 32 threads. Lanes that have branched apart form strands, which merge when they meet again.
#pragma once

#include <vector>

#include "machine/program.h"

namespace emulator {

class Block;

// A cp.async that no wait has forced yet. Until one does, its target holds poison.
struct PendingCopy {
  int lane;
  uint32_t group;
  char* target;
  const char* source;  // null for zeros
  uint32_t size;
};

struct Warp {
  Warp(Block& block, int index);

  Register& operator[](Slot slot) { return registers[slot]; }

  // Readies the warp for the block's current index.
  void start();

  // Runs as far ahead as it can. Returns whether it moved at all.
  bool run();

  bool finished() const { return strands_.empty(); }

  // The block, thread and PTX line that the warp stands at.
  std::string position() const;

  Block& block;
  const int index;
  std::vector<Register> registers;
  std::vector<PendingCopy> copies;
  std::array<uint32_t, kWarpSize> committed_groups{};  // of cp.async, for each lane
  uint64_t awaited_barrier_phase = 0;

 private:
  struct Strand {
    size_t pc;
    LaneMask lanes;
  };

  bool run_strand(Strand& strand, size_t stop_pc);
  LaneMask guarded_lanes(const Instruction& instruction, LaneMask lanes);
  void merge_strands();
  uint64_t special_register(const std::string& name, int lane) const;
  std::string position(size_t pc, int lane) const;

  std::vector<Strand> strands_;  // by rising pc
  Strand split_off_{};
  LaneMask live_ = 0;
};

}  // namespace emulator

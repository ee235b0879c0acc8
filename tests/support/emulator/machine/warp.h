// 32 threads. Lanes that have branched apart form strands, which merge when they meet again.
#pragma once

#include <vector>

#include "machine/async_groups.h"
#include "machine/clock.h"
#include "machine/wgmma_registers.h"

namespace emulator {

class Block;

// A cp.async that no wait has forced yet.
struct PendingCopy {
  uint32_t target, size;
  const char* source;  // null for zeros
};

// What a wgmma holds until a wait ends it.
struct PendingProduct {
  std::vector<Slot> accumulators, operands;
  std::vector<uint32_t> cells = {};
};

struct Warp {
  Warp(Block& block, int index);

  Register& operator[](Slot slot) { return registers[slot]; }

  // The value that all of `lanes` must have in the register.
  uint64_t uniform(Slot slot, LaneMask lanes) const;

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
  Actor actor{index};
  AsyncGroups<PendingCopy> copies;
  AsyncGroups<uint32_t> tensor_stores;  // the cells that they read
  AsyncGroups<PendingProduct> products;
  WgmmaRegisters wgmma_registers;

 private:
  struct Strand {
    size_t pc;
    LaneMask lanes;
  };

  bool run_strand(Strand& strand, size_t stop_pc);
  LaneMask guarded_lanes(const Instruction& instruction, LaneMask lanes);
  void exit_lanes(LaneMask lanes);
  void merge_strands();
  uint64_t special_register(const std::string& name, int lane) const;
  std::string position(size_t pc, int lane) const;

  std::vector<Strand> strands_;  // by rising pc
  Strand split_off_{};
  LaneMask live_ = 0;
};

}  // namespace emulator

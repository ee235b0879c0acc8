// The rules on registers that a wgmma uses. ptxas repairs a breach quietly, at a cost in speed.
#pragma once

#include "machine/program.h"

namespace emulator {

class WgmmaRegisters {
 public:
  void clear(size_t registers) { states_.assign(registers, {}), fences_ = 0; }

  void fence() { ++fences_; }

  // Called for each instruction but wgmma itself.
  void check(const Instruction& instruction) {
    for (const Slot slot : instruction.registers) {
      if (states_[slot].as_accumulator) fail("missing wait: a wgmma in flight owns this register");
    }
    for (const Slot slot : instruction.written) {
      if (states_[slot].as_operand) fail("missing wait: a wgmma in flight reads this register");
      states_[slot].fences_at_write = fences_;
    }
  }

  void start(const std::vector<Slot>& accumulators, const std::vector<Slot>& operands) {
    for (const Slot slot : accumulators) ++fenced(slot).as_accumulator;
    for (const Slot slot : operands) {
      if (states_[slot].as_accumulator) fail("missing wait: a wgmma in flight owns this operand");
      ++fenced(slot).as_operand;
    }
  }

  void finish(const std::vector<Slot>& accumulators, const std::vector<Slot>& operands) {
    for (const Slot slot : accumulators) --states_[slot].as_accumulator;
    for (const Slot slot : operands) --states_[slot].as_operand;
  }

 private:
  struct State {
    int as_accumulator = 0, as_operand = 0;  // how many wgmmas in flight use it so
    uint64_t fences_at_write = 0;
  };

  State& fenced(Slot slot) {
    if (states_[slot].fences_at_write == fences_) {
      fail("missing wgmma.fence since this wgmma's registers were written");
    }
    return states_[slot];
  }

  std::vector<State> states_;
  uint64_t fences_ = 0;
};

}  // namespace emulator

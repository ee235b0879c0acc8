#include "machine/warp.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine/block.h"

namespace emulator {

Warp::Warp(Block& block, int index)
    : block(block), index(index), registers(block.program.syntax.registers) {
  std::memset(static_cast<void*>(registers.data()), kPoison, registers.size() * sizeof(Register));
  for (const auto& [value, slot] : block.program.constants) registers[slot].fill(value);
}

void Warp::start() {
  for (const auto& [name, slot] : block.program.syntax.special_registers) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      registers[slot][lane] = special_register(name, lane);
  }
  const unsigned threads = block.launch.threads - index * kWarpSize;
  live_ = threads >= kWarpSize ? kAllLanes : (1u << threads) - 1;
  strands_ = {{0, live_}};
  copies.clear();
  actor = Actor(index);
  if (block.program.has_wgmma) wgmma_registers.clear(registers.size());
}

uint64_t Warp::uniform(Slot slot, LaneMask lanes) const {
  const uint64_t value = registers[slot][std::countr_zero(lanes)];
  for_each_lane(lanes, [&](int lane) {
    if (registers[slot][lane] != value) fail("this operand must be the same in every lane");
  });
  return value;
}

uint64_t Warp::special_register(const std::string& name, int lane) const {
  const size_t axis = name.back() - 'x';
  if (name == "%tid.x") return index * kWarpSize + lane;
  if (name == "%ntid.x") return block.launch.threads;
  if (name.starts_with("%ctaid.")) return block.index.at(axis);
  if (name.starts_with("%nctaid.")) return block.launch.grid.at(axis);
  if (name == "%laneid") return lane;
  if (name == "_") return 0;  // a sink
  fail("unknown register ", name);
}

// The lowest pc goes first, so that lanes which lag catch up and merge.
bool Warp::run() {
  bool moved = false;
  for (size_t next = 0; next < strands_.size();) {
    Strand& strand = strands_[next];
    const size_t stop_pc = next + 1 < strands_.size() ? strands_[next + 1].pc : SIZE_MAX;
    try {
      if (!run_strand(strand, stop_pc)) {
        ++next;
        continue;
      }
    } catch (const LaneFault& fault) {
      fail(fault.what(), "\n  in ", position(strand.pc, fault.lane));
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  in ", position(strand.pc, std::countr_zero(strand.lanes)));
    }
    moved = true;
    merge_strands();
    next = 0;
  }
  return moved;
}

// Runs until the strand blocks, branches, exits or reaches `stop_pc`. Returns whether it moved.
bool Warp::run_strand(Strand& strand, size_t stop_pc) {
  using Flow = Instruction::Flow;
  const size_t start = strand.pc;
  for (const Instruction* code = block.program.instructions.data(); strand.pc < stop_pc;
       ++strand.pc) {
    const Instruction& instruction = code[strand.pc];
    const LaneMask lanes = guarded_lanes(instruction, strand.lanes);
    if (lanes == 0) continue;
    actor.line = instruction.line;
    if (block.program.has_wgmma) wgmma_registers.check(instruction);
    switch (instruction.flow) {
      case Flow::kCollective:
        if (strand.lanes != live_) return strand.pc != start;
        if (lanes != live_) fail("only some lanes run an instruction that needs the whole warp");
        [[fallthrough]];
      case Flow::kNext:
        instruction.action(*this, lanes);
        break;
      case Flow::kWait:
        if (!instruction.ready(*this, lanes)) return strand.pc != start;
        break;
      case Flow::kBranch:
        split_off_ = {instruction.target, lanes};
        strand = {strand.pc + 1, strand.lanes & ~lanes};
        return true;
      case Flow::kExit:
        exit_lanes(lanes);
        strand = {strand.pc + 1, strand.lanes & ~lanes};
        return true;
    }
  }
  return true;
}

LaneMask Warp::guarded_lanes(const Instruction& instruction, LaneMask lanes) {
  if (!instruction.guard) return lanes;
  const Register& predicate = registers[instruction.guard->predicate];
  LaneMask set = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) set |= LaneMask(predicate[lane] & 1) << lane;
  return lanes & (instruction.guard->negated ? ~set : set);
}

void Warp::exit_lanes(LaneMask lanes) {
  if ((live_ &= ~lanes) != 0) return;
  if (!products.empty()) fail("missing wait: the warp exits with a wgmma in flight");
  if (!tensor_stores.empty()) fail("missing wait: the warp exits with a TMA store in flight");
  block.warp_exited();
}

void Warp::merge_strands() {
  strands_.push_back(std::exchange(split_off_, {}));
  std::erase_if(strands_, [](Strand strand) { return strand.lanes == 0; });
  std::ranges::sort(strands_, {}, &Strand::pc);
  for (size_t i = strands_.size(); i-- > 1;) {
    if (strands_[i].pc != strands_[i - 1].pc) continue;
    strands_[i - 1].lanes |= strands_[i].lanes;
    strands_.erase(strands_.begin() + i);
  }
}

std::string Warp::position() const {
  return position(strands_.front().pc, std::countr_zero(strands_.front().lanes));
}

std::string Warp::position(size_t pc, int lane) const {
  const Program& program = block.program;
  const Statement& statement = program.syntax.statements.at(program.instructions[pc].statement);
  return join("block (", block.index[0], ", ", block.index[1], ", ", block.index[2], "), thread ",
              index * kWarpSize + lane, ", PTX line ", statement.line, ": ", statement.opcode);
}

}  // namespace emulator

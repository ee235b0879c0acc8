// What a file of instructions needs to turn one statement into steps of a Program.
#pragma once

#include <initializer_list>
#include <string_view>

#include "machine/warp.h"

namespace emulator {

// [register + offset]
struct Address {
  Slot base;
  uint64_t offset;

  uint64_t of(Warp& warp, int lane) const { return warp[base][lane] + offset; }

  Register of(Warp& warp) const {
    Register all = warp[base];
    for (uint64_t& address : all) address += offset;
    return all;
  }

  // Shared addresses are 32 bits wide, whatever register holds them.
  Register in_shared(Warp& warp) const {
    Register all = of(warp);
    for (uint64_t& address : all) address = uint32_t(address);
    return all;
  }
};

// [map, {coordinates}]
struct TensorAddress {
  Slot map;
  std::vector<Slot> coordinates;
};

class Decoder {
 public:
  Decoder(Program& program, size_t statement);

  // Modifiers. Any that is left untaken makes the instruction unknown.
  bool take(std::string_view modifier);
  void require(std::initializer_list<std::string_view> modifiers);
  // The first modifier, in the statement's order, that is among `choices`; or "".
  std::string_view take_any(std::initializer_list<std::string_view> choices);
  [[noreturn]] void refuse() const;

  // Operands, by position. Any that is left unread makes the instruction unknown.
  size_t operand_count() const { return statement_.operands.size(); }
  bool is_list(size_t position) const;
  Slot slot(size_t position);
  std::vector<Slot> slots(size_t position);  // of a list, or of a single operand
  std::vector<Slot> slots(size_t position, size_t count);
  Address address(size_t position);
  TensorAddress tensor_address(size_t position, size_t rank);
  uint64_t constant(size_t position);
  size_t label(size_t position);
  Slot slot_holding(uint64_t constant);

  void emit(Action action) { emit({.action = std::move(action)}); }
  void emit_collective(Action action) {
    emit({.flow = Instruction::Flow::kCollective, .action = std::move(action)});
  }
  void emit_wait(Condition ready) {
    emit({.flow = Instruction::Flow::kWait, .ready = std::move(ready)});
  }
  void emit_wgmma(Action action);
  void emit(Instruction instruction);

  void decode();

 private:
  const Operand& operand(size_t position);
  const Operand& operand(size_t position, Operand::Kind kind);
  Slot slot_of(const Operand& operand);

  Program& program_;
  const size_t index_;
  const Statement& statement_;
  std::vector<std::string_view> words_;  // the untaken modifiers
  std::vector<bool> operand_read_;
};

// A static object of this type adds opcodes to those that the emulator knows. A name may include
// leading modifiers, as in cp.async.bulk, and the longest match decodes a statement.
struct Opcodes {
  using Decode = void (*)(Decoder&);
  Opcodes(std::initializer_list<std::pair<std::string_view, Decode>> opcodes);
};

}  // namespace emulator

#include "instructions/decoder.h"

#include <algorithm>

namespace emulator {
namespace {

std::map<std::string_view, Opcodes::Decode>& known_opcodes() {
  static std::map<std::string_view, Opcodes::Decode> opcodes;
  return opcodes;
}

}  // namespace

Opcodes::Opcodes(std::initializer_list<std::pair<std::string_view, Decode>> opcodes) {
  known_opcodes().insert(opcodes.begin(), opcodes.end());
}

Decoder::Decoder(Program& program, size_t statement)
    : program_(program),
      index_(statement),
      statement_(program.syntax.statements[statement]),
      operand_read_(statement_.operands.size()) {
  const std::string_view opcode = statement_.opcode;
  for (size_t start = 0, end = 0; end != opcode.npos; start = end + 1) {
    end = opcode.find('.', start);
    const std::string_view word = opcode.substr(start, end - start);
    words_.push_back(word == "shared::cta" ? "shared" : word);
  }
}

void Decoder::decode() {
  const auto found = known_opcodes().find(words_.front());
  if (found == known_opcodes().end()) refuse();
  found->second(*this);
  if (words_.size() > 1 || std::count(operand_read_.begin(), operand_read_.end(), false)) refuse();
}

void Decoder::refuse() const {
  fail("unknown instruction\n  in PTX line ", statement_.line, ": ", statement_.opcode);
}

bool Decoder::take(std::string_view modifier) { return !take_any({modifier}).empty(); }

void Decoder::require(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (!take(modifier)) refuse();
  }
}

std::string_view Decoder::take_any(std::initializer_list<std::string_view> choices) {
  const auto found =
      std::find_first_of(words_.begin() + 1, words_.end(), choices.begin(), choices.end());
  if (found == words_.end()) return "";
  const std::string_view modifier = *found;
  words_.erase(found);
  return modifier;
}

const Operand& Decoder::operand(size_t position) {
  if (position >= operand_count()) refuse();
  operand_read_[position] = true;
  return statement_.operands[position];
}

const Operand& Decoder::operand(size_t position, Operand::Kind kind) {
  if (operand(position).kind != kind) refuse();
  return operand(position);
}

bool Decoder::is_list(size_t position) const {
  return position < operand_count() && statement_.operands[position].kind == Operand::Kind::kList;
}

Slot Decoder::slot_of(const Operand& operand) {
  if (operand.kind == Operand::Kind::kRegister) return operand.value;
  if (operand.kind != Operand::Kind::kConstant) refuse();
  const auto [entry, is_new] =
      program_.constants.try_emplace(operand.value, program_.syntax.registers);
  program_.syntax.registers += is_new;
  return entry->second;
}

Slot Decoder::slot(size_t position) { return slot_of(operand(position)); }

std::vector<Slot> Decoder::slots(size_t position) {
  if (!is_list(position)) return {slot(position)};
  std::vector<Slot> found;
  for (const Operand& part : operand(position).parts) found.push_back(slot_of(part));
  return found;
}

std::vector<Slot> Decoder::slots(size_t position, size_t count) {
  std::vector<Slot> found = slots(position);
  if (found.size() != count) refuse();
  return found;
}

Address Decoder::address(size_t position) {
  const Operand& found = operand(position, Operand::Kind::kAddress);
  return {slot_of(found.parts.front()), found.value};
}

uint64_t Decoder::constant(size_t position) {
  return operand(position, Operand::Kind::kConstant).value;
}

size_t Decoder::label(size_t position) { return operand(position, Operand::Kind::kLabel).value; }

void Decoder::emit(Instruction instruction) {
  instruction.guard = statement_.guard;
  instruction.statement = index_;
  program_.instructions.push_back(std::move(instruction));
}

Program decode(KernelSyntax syntax) {
  Program program{std::move(syntax)};
  program.syntax.statements.push_back({.line = 0, .opcode = "ret"});  // for running off the end
  std::vector<size_t> first_instruction;
  for (size_t statement = 0; statement < program.syntax.statements.size(); ++statement) {
    first_instruction.push_back(program.instructions.size());
    Decoder(program, statement).decode();
  }
  for (Instruction& instruction : program.instructions) {
    instruction.target = first_instruction[instruction.target];
  }
  return program;
}

}  // namespace emulator

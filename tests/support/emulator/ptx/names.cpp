#include "ptx/names.h"

#include "fault.h"

namespace emulator {

void Names::open_scope() {
  scopes_.push_back({.parent = current_});
  current_ = scopes_.size() - 1;
}

void Names::close_scope() { current_ = scope().parent; }

Slot* Names::find_register(const std::string& name) {
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  for (size_t index = current_; index != 0; index = scopes_[index].parent) {
    Scope& outer = scopes_[index];
    if (const auto found = outer.registers.find(name); found != outer.registers.end()) {
      return &found->second;
    }
    const auto family = outer.families.find(name.substr(0, digits));
    if (family != outer.families.end() && digits < name.size() &&
        std::stoul(name.substr(digits)) < family->second) {
      return &(outer.registers[name] = kUnused);
    }
  }
  if (name.front() != '%' && name != "_") return nullptr;
  return &kernel_.special_registers.try_emplace(name, kUnused).first->second;
}

Operand Names::look_up(const std::string& name) {
  if (Slot* slot = find_register(name)) {
    if (*slot == kUnused) *slot = kernel_.registers++;  // only registers in use take up memory
    return {Operand::Kind::kRegister, *slot};
  }
  if (const auto found = variables_.find(name); found != variables_.end()) {
    return {Operand::Kind::kConstant, found->second};
  }
  label_uses_.push_back({name, current_});
  return {Operand::Kind::kLabel, label_uses_.size() - 1};
}

size_t Names::find_label(const LabelUse& use, int line) const {
  for (size_t index = use.scope; index != 0; index = scopes_[index].parent) {
    const auto& labels = scopes_[index].labels;
    if (const auto found = labels.find(use.name); found != labels.end()) return found->second;
  }
  fail("PTX line ", line, ": unknown name ", use.name);
}

void Names::resolve_labels() {
  for (Statement& statement : kernel_.statements) {
    for (Operand& operand : statement.operands) {
      if (operand.kind != Operand::Kind::kLabel) continue;
      operand.value = find_label(label_uses_[operand.value], statement.line);
    }
  }
}

}  // namespace emulator

// What the names in a kernel stand for. Inline assembly reuses names inside nested braces, so both
// registers and labels belong to a scope.
#pragma once

#include <unordered_map>

#include "ptx/syntax.h"

namespace emulator {

class Names {
 public:
  explicit Names(KernelSyntax& kernel) : kernel_(kernel) {}

  void open_scope();
  void close_scope();
  bool in_body() const { return current_ != 0; }

  void declare_register(const std::string& name) { scope().registers[name] = kUnused; }
  void declare_registers(const std::string& prefix, size_t count) {
    scope().families[prefix] = count;
  }
  void declare_variable(const std::string& name, uint64_t address) { variables_[name] = address; }
  void declare_label(const std::string& name) { scope().labels[name] = kernel_.statements.size(); }

  // Any name that is not a register or variable is taken for a label, which may come later.
  Operand look_up(const std::string& name);

  // Points every label operand at its statement.
  void resolve_labels();

 private:
  static constexpr Slot kUnused = -1;

  struct Scope {
    size_t parent = 0;
    std::unordered_map<std::string, Slot> registers = {};
    std::unordered_map<std::string, size_t> families = {}, labels = {};
  };
  struct LabelUse {
    std::string name;
    size_t scope;
  };

  Scope& scope() { return scopes_[current_]; }
  Slot* find_register(const std::string& name);
  size_t find_label(const LabelUse& use, int line) const;

  KernelSyntax& kernel_;
  std::vector<Scope> scopes_{1};
  size_t current_ = 0;
  std::unordered_map<std::string, uint64_t> variables_;
  std::vector<LabelUse> label_uses_;
};

}  // namespace emulator

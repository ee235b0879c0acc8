// One kernel's PTX, parsed, with every name resolved to a number.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace emulator {

using Slot = uint32_t;  // an index into a warp's registers

// Static shared memory is at most 48 KiB, so an overrun from it never lands in dynamic memory.
constexpr uint64_t kDynamicSharedStart = 49 * 1024;

struct Operand {
  enum class Kind {
    kRegister,  // `value` is its slot
    kConstant,  // a literal, or the address of a parameter or shared variable
    kLabel,     // `value` is the statement that it marks
    kList,      // {a, b} or a|b, in `parts`
    kAddress,   // [parts[0] + value]
  };
  Kind kind;
  uint64_t value = 0;
  std::vector<Operand> parts = {};
};

struct Guard {
  Slot predicate;
  bool negated;
};

struct Statement {
  int line;
  std::string opcode;  // with its modifiers
  std::optional<Guard> guard;
  std::vector<Operand> operands;
};

struct Parameter {
  size_t offset, size;
};

struct KernelSyntax {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Statement> statements;
  Slot registers = 0;
  std::map<std::string, Slot> special_registers;  // %tid.x and the like
  size_t static_shared_bytes = 0;
  unsigned max_threads = 1024;
  bool needs_max_threads = false;  // .reqntid
};

// Parses the first kernel in `ptx`.
KernelSyntax parse_kernel(std::string_view ptx);

}  // namespace emulator

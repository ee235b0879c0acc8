// One kernel's PTX, parsed, with every name resolved to a number.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace emulator {

using Slot = uint32_t;  // an index into a warp's registers

// Dynamic shared memory grows up from the first of these, and static down from the second, which is
// as far as a wgmma descriptor reaches. An overrun from one never lands in the other.
constexpr uint64_t kDynamicSharedStart = 1024, kStaticSharedEnd = 256 * 1024;

// Where parameters lie among generic addresses. No host memory is there.
constexpr uint64_t kGenericParameterStart = uint64_t{1} << 62;

struct Operand {
  enum class Kind {
    kRegister,  // `value` is its slot
    kConstant,  // a literal, or the address of a parameter or shared variable
    kLabel,     // `value` is the statement that it marks
    kList,      // {a, b} or a|b, in `parts`
    kAddress,   // [parts[0] + value], or for a tensor [parts[0], parts[1]]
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
  std::string target;  // such as sm_90a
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

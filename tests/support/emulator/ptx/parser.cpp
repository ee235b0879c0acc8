#include <algorithm>

#include "fault.h"
#include "ptx/names.h"
#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace emulator {
namespace {

size_t aligned(size_t offset, size_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

struct Variable {
  std::string name;
  size_t size, alignment;
};

class Parser {
 public:
  explicit Parser(std::string_view ptx) : tokens_(ptx) {}

  KernelSyntax parse() {
    while (!tokens_.take_if(".entry")) {
      const std::string_view token = tokens_.take();
      if (token == ".shared") declare_shared();
      if (token == ".target") kernel_.target = tokens_.take();
    }
    kernel_.name = tokens_.take();
    parse_parameters();
    parse_launch_bounds();
    do {
      parse_body_item();
    } while (names_.in_body());
    names_.resolve_labels();
    return std::move(kernel_);
  }

 private:
  // [.align N] .type [.ptr .space .align N] name [[count]]
  Variable parse_variable() {
    const size_t alignment = tokens_.take_if(".align") ? tokens_.take_number() : 0;
    const size_t element = std::stoul(std::string(tokens_.take().substr(2))) / 8;
    while (tokens_.peek().starts_with('.')) {  // these describe what a pointer points to
      if (tokens_.take() == ".align") tokens_.take_number();
    }
    Variable variable{std::string(tokens_.take()), element, std::max(alignment, element)};
    if (tokens_.take_if("[")) {
      variable.size *= tokens_.at_number() ? tokens_.take_number() : 0;
      tokens_.expect("]");
    }
    return variable;
  }

  void declare_shared() {
    const Variable variable = parse_variable();
    tokens_.expect(";");
    if (variable.size == 0) return names_.declare_variable(variable.name, kDynamicSharedStart);
    size_t& total = kernel_.static_shared_bytes;
    total = aligned(total + variable.size, variable.alignment);
    names_.declare_variable(variable.name, kStaticSharedEnd - total);
  }

  void parse_parameters() {
    tokens_.expect("(");
    for (size_t end = 0; tokens_.take_if(".param"); tokens_.take_if(",")) {
      const Variable variable = parse_variable();
      const size_t offset = aligned(end, variable.alignment);
      names_.declare_variable(variable.name, offset);
      kernel_.parameters.push_back({offset, variable.size});
      end = offset + variable.size;
    }
    tokens_.expect(")");
  }

  void parse_launch_bounds() {
    while (tokens_.peek() != "{") {
      const std::string_view directive = tokens_.take();
      unsigned product = tokens_.take_number();
      while (tokens_.take_if(",")) product *= tokens_.take_number();
      if (directive == ".maxntid" || directive == ".reqntid") {
        kernel_.max_threads = product;
        kernel_.needs_max_threads = directive == ".reqntid";
      } else if (directive != ".minnctapersm" && directive != ".maxnreg") {
        fail("PTX line ", tokens_.line(), ": unknown directive ", directive);
      }
    }
  }

  void parse_body_item() {
    if (tokens_.take_if("{")) return names_.open_scope();
    if (tokens_.take_if("}")) return names_.close_scope();
    if (tokens_.take_if(".shared")) return declare_shared();
    if (tokens_.take_if(".pragma")) return tokens_.skip_past(";");
    if (tokens_.peek().starts_with(".reg")) return declare_registers();

    Statement statement{.line = tokens_.line()};
    if (tokens_.take_if("@")) {
      const bool negated = tokens_.take_if("!");
      statement.guard = Guard{Slot(parse_operand().value), negated};
    }
    statement.opcode = tokens_.take();
    if (tokens_.take_if(":")) return names_.declare_label(statement.opcode);
    if (statement.opcode.front() == '.') {
      fail("PTX line ", statement.line, ": unknown directive ", statement.opcode);
    }
    statement.operands = parse_operands_until(";");
    kernel_.statements.push_back(std::move(statement));
  }

  // .reg .type a, b<4>;  Every register is 64 bits wide here, so the type is not kept.
  void declare_registers() {
    while (tokens_.peek().starts_with('.')) tokens_.take();
    do {
      const std::string name(tokens_.take());
      if (tokens_.take_if("<")) {
        names_.declare_registers(name, tokens_.take_number());
        tokens_.expect(">");
      } else {
        names_.declare_register(name);
      }
    } while (tokens_.take_if(","));
    tokens_.expect(";");
  }

  std::vector<Operand> parse_operands_until(std::string_view end) {
    std::vector<Operand> operands;
    while (!tokens_.take_if(end)) {
      if (!operands.empty()) tokens_.expect(",");
      operands.push_back(parse_operand());
    }
    return operands;
  }

  Operand parse_operand() {
    if (tokens_.at_number()) return {Operand::Kind::kConstant, tokens_.take_number()};
    if (tokens_.take_if("{")) return {Operand::Kind::kList, 0, parse_operands_until("}")};
    if (tokens_.take_if("[")) {
      Operand address{Operand::Kind::kAddress, 0, {parse_operand()}};
      if (tokens_.take_if("+")) address.value = tokens_.take_number();
      if (tokens_.take_if(",")) address.parts.push_back(parse_operand());
      tokens_.expect("]");
      return address;
    }
    const Operand named = names_.look_up(std::string(tokens_.take()));
    return tokens_.take_if("|") ? Operand{Operand::Kind::kList, 0, {named, parse_operand()}}
                                : named;
  }

  Tokens tokens_;
  KernelSyntax kernel_;
  Names names_{kernel_};
};

}  // namespace

KernelSyntax parse_kernel(std::string_view ptx) { return Parser(ptx).parse(); }

}  // namespace emulator

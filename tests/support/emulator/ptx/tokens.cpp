#include "ptx/tokens.h"

#include <algorithm>
#include <cctype>

#include "fault.h"

namespace emulator {
namespace {

// Opcodes keep their modifiers, as in st.shared::cta.b32. A lone colon ends a label.
size_t word_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const char c = text[length];
    if (text.substr(length).starts_with("::")) {
      length += 2;
    } else if (std::isalnum(c) || c == '_' || c == '%' || c == '$' || c == '.') {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

void Tokens::skip_blanks() {
  while (!rest_.empty()) {
    if (rest_.starts_with("//")) {
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    } else if (std::isspace(rest_.front())) {
      line_ += rest_.front() == '\n';
      rest_.remove_prefix(1);
    } else {
      return;
    }
  }
}

void Tokens::advance() {
  skip_blanks();
  current_ = rest_.substr(0, std::max<size_t>(word_length(rest_), 1));
  rest_.remove_prefix(current_.size());
}

std::string_view Tokens::take() {
  const std::string_view token = current_;
  if (token.empty()) fail("the PTX ends too soon");
  advance();
  return token;
}

bool Tokens::take_if(std::string_view token) {
  if (current_ != token) return false;
  advance();
  return true;
}

void Tokens::expect(std::string_view token) {
  if (!take_if(token)) fail("PTX line ", line_, ": expected '", token, "', found '", current_, "'");
}

void Tokens::skip_past(std::string_view token) {
  while (take() != token) {
  }
}

bool Tokens::at_number() const {
  return current_ == "-" || (!current_.empty() && std::isdigit(current_.front()));
}

uint64_t Tokens::take_number() {
  if (take_if("-")) return -take_number();
  if (!at_number()) fail("PTX line ", line_, ": expected a number, found '", current_, "'");
  std::string text(take());
  if (text.back() == 'U') text.pop_back();
  const bool float_bits =
      text.size() > 2 && text[0] == '0' && std::string_view("fFdD").find(text[1]) != text.npos;
  if (float_bits) text[1] = 'x';
  size_t used;
  const uint64_t value = std::stoull(text, &used, 0);
  if (used != text.size()) fail("PTX line ", line_, ": cannot read the number ", text);
  return value;
}

}  // namespace emulator

// PTX text as words and punctuation, without comments.
#pragma once

#include <cstdint>
#include <string_view>

namespace emulator {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  std::string_view peek() const { return current_; }  // empty at the end
  int line() const { return line_; }

  std::string_view take();
  bool take_if(std::string_view token);
  void expect(std::string_view token);
  void skip_past(std::string_view token);

  // An integer, possibly negative, or the bits of a 0f or 0d literal.
  bool at_number() const;
  uint64_t take_number();

 private:
  void advance();
  void skip_blanks();

  std::string_view rest_, current_;
  int line_ = 1;
};

}  // namespace emulator

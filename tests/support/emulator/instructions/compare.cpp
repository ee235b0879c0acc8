// Comparison and selection.
#include "instructions/lanewise.h"
#include "instructions/types.h"

namespace emulator {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

int take_comparison(Decoder& d) {
  static const std::map<std::string, int> kOrdered{{"lt", kLess},
                                                   {"eq", kEqual},
                                                   {"gt", kGreater},
                                                   {"le", kLess | kEqual},
                                                   {"ge", kGreater | kEqual},
                                                   {"ne", kLess | kGreater}};
  for (const auto& [name, outcomes] : kOrdered) {
    if (d.take(name)) return outcomes;
    if (d.take(name + "u")) return outcomes | kUnordered;
  }
  if (d.take("nan")) return kUnordered;
  d.require({"num"});
  return kLess | kEqual | kGreater;
}

void set_predicate(Decoder& d) {
  const int holds_for = take_comparison(d);
  with_number_type(d, [&]<typename T>(T) {
    lanewise<bool, T, T>(d, [=](T a, T b) {
      return (holds_for & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
    });
  });
}

void select(Decoder& d) {
  take_type(d);
  lanewise<uint64_t, uint64_t, uint64_t, bool>(
      d, [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
}

const Opcodes kOpcodes{{"setp", set_predicate}, {"selp", select}};

}  // namespace
}  // namespace emulator

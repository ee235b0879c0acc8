// Running a grid.
#pragma once

#include "machine/program.h"

namespace emulator {

using Index3 = std::array<unsigned, 3>;

// Which of the warps that can move goes next. It then runs until it has to wait, so a missing
// barrier shows up as a wrong result in one order or another.
enum class Order { kForward, kReverse, kRandom };

struct Launch {
  Index3 grid;
  unsigned threads;  // blocks are one-dimensional
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  Order order;
};

// Copies each argument to its parameter's place.
std::vector<char> pack_parameters(const KernelSyntax& kernel, const void* const* arguments);

void run_grid(const Program& program, const Launch& launch);

}  // namespace emulator

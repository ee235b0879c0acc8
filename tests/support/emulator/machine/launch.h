// Running a grid.
#pragma once

#include "machine/program.h"
#include "machine/tally.h"

namespace emulator {

using Index3 = std::array<unsigned, 3>;

// The order of blocks, and of the warps that can move. A warp runs until it has to wait.
enum class Order { kForward, kReverse, kRandom };

struct Launch {
  Index3 grid;
  unsigned threads;  // blocks are one-dimensional
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  Order order;
  bool counted;

  const char* locate_parameter(uint64_t offset, size_t size) const;
};

// Copies each argument to its parameter's place.
std::vector<char> pack_parameters(const KernelSyntax& kernel, const void* const* arguments);

Counts run_grid(const Program& program, const Launch& launch);

}  // namespace emulator

#include "machine/launch.h"

#include <atomic>
#include <cstring>

#include "machine/block.h"

namespace emulator {

std::vector<char> pack_parameters(const KernelSyntax& kernel, const void* const* arguments) {
  std::vector<char> bytes;
  for (const Parameter& parameter : kernel.parameters) {
    bytes.resize(parameter.offset + parameter.size);
    std::memcpy(bytes.data() + parameter.offset, *arguments++, parameter.size);
  }
  return bytes;
}

// Blocks run on all of the host's threads, each of which reuses one Block.
void run_grid(const Program& program, const Launch& launch) {
  const Index3 grid = launch.grid;
  const uint64_t count = uint64_t{grid[0]} * grid[1] * grid[2];
  std::atomic<uint64_t> next = 0;
  std::string failure;
#pragma omp parallel if (count > 1)
  try {
    Block block(program, launch);
    for (uint64_t turn; (turn = next++) < count;) {
      const uint64_t flat = launch.order == Order::kReverse ? count - 1 - turn : turn;
      block.run({unsigned(flat % grid[0]), unsigned(flat / grid[0] % grid[1]),
                 unsigned(flat / grid[0] / grid[1])});
    }
  } catch (const std::exception& error) {
    next = count;
#pragma omp critical(emulator_failure)
    failure = error.what();
  }
  if (!failure.empty()) fail(failure);
}

}  // namespace emulator

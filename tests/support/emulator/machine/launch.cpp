#include "machine/launch.h"

#include <atomic>
#include <cstring>
#include <numeric>
#include <random>

#include "machine/block.h"

namespace emulator {
namespace {

std::vector<uint64_t> blocks_in_order(uint64_t count, Order order) {
  std::vector<uint64_t> blocks(count);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (order == Order::kReverse) std::ranges::reverse(blocks);
  if (order == Order::kRandom) std::ranges::shuffle(blocks, std::minstd_rand());
  return blocks;
}

}  // namespace

const char* Launch::locate_parameter(uint64_t offset, size_t size) const {
  if (!Span{0, parameters.size()}.holds(offset, size)) {
    fail("out-of-bounds read of the kernel's parameters");
  }
  return &parameters[offset];
}

std::vector<char> pack_parameters(const KernelSyntax& kernel, const void* const* arguments) {
  std::vector<char> bytes;
  for (const Parameter& parameter : kernel.parameters) {
    bytes.resize(parameter.offset + parameter.size);
    std::memcpy(bytes.data() + parameter.offset, *arguments++, parameter.size);
  }
  return bytes;
}

// Blocks run on all of the host's threads, each of which reuses one Block.
Counts run_grid(const Program& program, const Launch& launch) {
  const auto [x, y, z] = launch.grid;
  const std::vector<uint64_t> blocks = blocks_in_order(uint64_t{x} * y * z, launch.order);
  std::atomic<uint64_t> next = 0;
  std::string failure = program.unknown_instruction;  // stands even if no thread reaches it
  Tally total(launch.counted);
#pragma omp parallel if (blocks.size() > 1)
  try {
    Block block(program, launch);
    for (uint64_t turn; (turn = next++) < blocks.size();) {
      const uint64_t flat = blocks[turn], plane = flat / launch.grid[0];
      block.run({unsigned(flat % launch.grid[0]), unsigned(plane % launch.grid[1]),
                 unsigned(plane / launch.grid[1])});
    }
#pragma omp critical(emulator_results)
    total.add(block.tally);
  } catch (const std::exception& error) {
    next = blocks.size();
#pragma omp critical(emulator_results)
    failure = error.what();
  }
  if (!failure.empty()) fail(failure);
  return total.counts();
}

}  // namespace emulator

// A thread block: its warps, the memory and barrier that they share, and the order they run in.
#pragma once

#include <deque>
#include <random>

#include "machine/launch.h"
#include "machine/shared_memory.h"
#include "machine/warp.h"

namespace emulator {

class Block {
 public:
  Block(const Program& program, const Launch& launch);

  void run(Index3 block_index);

  void arrive_at_barrier(Warp& warp);
  bool has_passed_barrier(const Warp& warp);

  const Program& program;
  const Launch& launch;
  Index3 index{};
  SharedMemory shared;

 private:
  std::deque<Warp> warps_;
  std::vector<Warp*> unfinished_;
  size_t barrier_arrivals_ = 0;
  uint64_t barrier_phase_ = 0;
};

}  // namespace emulator

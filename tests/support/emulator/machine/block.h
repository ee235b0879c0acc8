// A thread block: its warps, the memory and barriers that they share, and the order they run in.
#pragma once

#include <deque>

#include "machine/launch.h"
#include "machine/mbarriers.h"
#include "machine/named_barriers.h"
#include "machine/warp.h"

namespace emulator {

class Block {
 public:
  Block(const Program& program, const Launch& launch);

  void run(Index3 block_index);

  const Program& program;
  const Launch& launch;
  Index3 index{};
  SharedMemory shared;
  NamedBarriers barriers;
  Mbarriers mbarriers{shared};
  Tally tally;  // over every run

  // Called by each warp as it exits.
  void warp_exited();

 private:
  std::deque<Warp> warps_;
  size_t exited_ = 0;
};

}  // namespace emulator

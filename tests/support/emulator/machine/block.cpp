#include "machine/block.h"

#include <algorithm>
#include <random>

namespace emulator {

Block::Block(const Program& program, const Launch& launch)
    : program(program),
      launch(launch),
      shared(program.syntax.static_shared_bytes, launch.dynamic_shared_bytes),
      tally(launch.counted) {
  for (unsigned warp = 0; warp * kWarpSize < launch.threads; ++warp) {
    warps_.emplace_back(*this, warp);
  }
}

void Block::run(Index3 block_index) {
  index = block_index;
  shared.poison();
  barriers = NamedBarriers(warps_.size());
  mbarriers.clear();
  exited_ = 0;
  std::vector<Warp*> unfinished;
  for (Warp& warp : warps_) {
    warp.start();
    unfinished.push_back(&warp);
  }
  if (launch.order == Order::kReverse) std::ranges::reverse(unfinished);
  std::minstd_rand random(1 + index[0] + index[1] + index[2]);

  while (!unfinished.empty()) {
    if (launch.order == Order::kRandom) std::ranges::shuffle(unfinished, random);
    if (std::ranges::none_of(unfinished, &Warp::run)) {
      std::string report = "deadlock: no warp can move";
      for (const Warp* warp : unfinished) report += "\n  in " + warp->position();
      fail(report);
    }
    std::erase_if(unfinished, [](const Warp* warp) { return warp->finished(); });
  }
}

void Block::warp_exited() {
  barriers.warp_exited();
  if (++exited_ == warps_.size()) mbarriers.require_no_loads();
}

}  // namespace emulator

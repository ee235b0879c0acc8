#include "machine/block.h"

#include <algorithm>

namespace emulator {

Block::Block(const Program& program, const Launch& launch)
    : program(program),
      launch(launch),
      shared(program.syntax.static_shared_bytes, launch.dynamic_shared_bytes) {
  for (unsigned warp = 0; warp * kWarpSize < launch.threads; ++warp)
    warps_.emplace_back(*this, warp);
}

void Block::run(Index3 block_index) {
  index = block_index;
  shared.poison();
  for (Warp& warp : warps_) {
    warp.start();
    unfinished_.push_back(&warp);
  }
  if (launch.order == Order::kReverse) std::ranges::reverse(unfinished_);
  std::minstd_rand random(1 + index[0] + index[1] + index[2]);

  while (!unfinished_.empty()) {
    if (launch.order == Order::kRandom) std::ranges::shuffle(unfinished_, random);
    if (std::ranges::none_of(unfinished_, &Warp::run)) {
      fail("deadlock: no warp can move\n  in ", unfinished_.front()->position());
    }
    std::erase_if(unfinished_, [](const Warp* warp) { return warp->finished(); });
  }
}

void Block::arrive_at_barrier(Warp& warp) {
  warp.awaited_barrier_phase = barrier_phase_;
  ++barrier_arrivals_;
}

// Warps that have exited are not waited for.
bool Block::has_passed_barrier(const Warp& warp) {
  if (barrier_arrivals_ == unfinished_.size()) barrier_arrivals_ = 0, ++barrier_phase_;
  return warp.awaited_barrier_phase < barrier_phase_;
}

}  // namespace emulator

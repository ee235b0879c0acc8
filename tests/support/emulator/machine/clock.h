// Vector clocks: what each warp knows to have happened.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace emulator {

// Actors 0 to 31 are warps. Each later one is the TMA loads that complete on one mbarrier.
constexpr int kMostWarps = 32, kMostActors = 64;

struct Clock {
  // Each actor's accesses up to this epoch come before the present. Those up to `fenced` also have
  // a fence.proxy.async between them and the present.
  std::array<uint32_t, kMostActors> seen{}, fenced{};

  void join(const Clock& other) {
    for (int actor = 0; actor < kMostActors; ++actor) {
      seen[actor] = std::max(seen[actor], other.seen[actor]);
      fenced[actor] = std::max(fenced[actor], other.fenced[actor]);
    }
  }
};

struct Actor {
  explicit Actor(int id) : id(id) { clock.seen[id] = 1; }

  uint32_t epoch() const { return clock.seen[id]; }

  // Publishes what the actor has done so far, and nothing that it does later.
  void release(Clock& barrier) {
    barrier.join(clock);
    ++clock.seen[id];
  }

  void fence_proxy() {
    clock.fenced = clock.seen;
    ++clock.seen[id];
  }

  int id;
  int line = 0;  // of the PTX being run
  Clock clock;
};

}  // namespace emulator

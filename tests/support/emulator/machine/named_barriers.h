// The 16 barriers of bar.sync and bar.arrive.
#pragma once

#include <vector>

#include "fault.h"
#include "machine/clock.h"

namespace emulator {

class NamedBarriers {
 public:
  static constexpr uint32_t kWholeBlock = 0;

  explicit NamedBarriers(size_t warps = 0) : live_warps_(warps) {}

  // The barrier opens once `warps` have arrived. If `waits`, it holds the actor until then.
  void arrive(Actor& actor, uint32_t id, uint32_t warps, bool waits) {
    if (id >= std::size(barriers_)) fail("there is no barrier ", id);
    Barrier& barrier = barriers_[id];
    if (barrier.arrived != 0 && barrier.expected != warps) {
      fail("warps disagree on the thread count of barrier ", id);
    }
    barrier.expected = warps;
    ++barrier.arrived;
    actor.release(barrier.clock);
    if (waits) barrier.waiting.push_back(&actor), held_[actor.id] = true;
    open_if_full(barrier);
  }

  bool holds(const Actor& actor) const { return held_[actor.id]; }

  // A barrier of the whole block does not wait for warps that have exited.
  void warp_exited() {
    --live_warps_;
    for (Barrier& barrier : barriers_) open_if_full(barrier);
  }

 private:
  struct Barrier {
    uint32_t expected = 0, arrived = 0;
    Clock clock;
    std::vector<Actor*> waiting;
  };

  void open_if_full(Barrier& barrier) {
    const size_t needed = barrier.expected == kWholeBlock ? live_warps_ : barrier.expected;
    if (barrier.arrived == 0 || barrier.arrived < needed) return;
    for (Actor* actor : barrier.waiting) actor->clock.join(barrier.clock), held_[actor->id] = false;
    barrier = {};
  }

  size_t live_warps_;
  Barrier barriers_[16];
  bool held_[kMostWarps] = {};
};

}  // namespace emulator

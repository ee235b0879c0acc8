// One kind of a warp's asynchronous operations, in the groups that each thread commits and awaits.
#pragma once

#include <vector>

#include "machine/lanes.h"

namespace emulator {

template <typename Operation>
class AsyncGroups {
 public:
  bool empty() const { return pending_.empty(); }
  void clear() { pending_.clear(), committed_ = {}; }

  void add(int lane, Operation operation) {
    pending_.push_back({lane, committed_[lane], std::move(operation)});
  }

  void commit(LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { ++committed_[lane]; });
  }

  // Calls `finish` on all but the `newest` committed groups of each lane.
  template <typename Finish>
  void wait(LaneMask lanes, uint32_t newest, Finish finish) {
    std::erase_if(pending_, [&](const Pending& pending) {
      const bool due =
          (lanes >> pending.lane & 1) && pending.group + newest < committed_[pending.lane];
      if (due) finish(pending.operation);
      return due;
    });
  }

 private:
  struct Pending {
    int lane;
    uint32_t group;
    Operation operation;
  };
  std::vector<Pending> pending_;
  std::array<uint32_t, kWarpSize> committed_{};
};

}  // namespace emulator

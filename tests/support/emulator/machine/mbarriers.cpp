#include "machine/mbarriers.h"

#include <utility>

namespace emulator {
namespace {

constexpr size_t kMbarrierBytes = 8;
constexpr uint32_t kLargestCount = (1 << 20) - 1;  // of arrivals, and of bytes

}  // namespace

void Mbarriers::Mbarrier::end_phase_if_complete() {
  if (pending != 0 || pending_bytes != 0) return;
  pending = count;
  parity ^= 1;
  ended = gathering;
}

// For the race detector, init and inval write the mbarrier's memory, and all else reads it.
void Mbarriers::overwrite(const Actor& actor, uint32_t address) {
  shared_.read(actor, address, kMbarrierBytes, {.writes = true});
}

Mbarriers::Mbarrier& Mbarriers::use(const Actor& actor, uint32_t address) {
  shared_.read(actor, address, kMbarrierBytes);
  const auto found = barriers_.find(address);
  if (found == barriers_.end() || !found->second.valid) fail("the mbarrier is not initialized");
  return found->second;
}

void Mbarriers::initialize(const Actor& actor, uint32_t address, uint32_t count) {
  if (count == 0 || count > kLargestCount) fail("an mbarrier cannot count ", count, " arrivals");
  overwrite(actor, address);
  const int id = kMostWarps + barriers_.size();
  if (id == kMostActors && !barriers_.contains(address)) fail("too many mbarriers to follow");
  if (!barriers_.contains(address)) barriers_.emplace(address, Mbarrier{Actor(id)});
  Mbarrier& barrier = barriers_.at(address);
  if (barrier.valid) fail("the mbarrier is already initialized");
  barrier = {.tma = barrier.tma, .valid = true, .count = count, .pending = count};
}

void Mbarriers::invalidate(const Actor& actor, uint32_t address) {
  Mbarrier& barrier = use(actor, address);
  if (!barrier.loads.empty()) fail("missing wait: a TMA load on this mbarrier is still in flight");
  overwrite(actor, address);
  barrier.valid = false;
}

void Mbarriers::expect_bytes(const Actor& actor, uint32_t address, uint32_t bytes) {
  if ((use(actor, address).pending_bytes += bytes) > kLargestCount) {
    fail("an mbarrier cannot expect so many bytes");
  }
}

void Mbarriers::arrive(Actor& actor, uint32_t address, uint32_t count) {
  Mbarrier& barrier = use(actor, address);
  if (count == 0 || count > barrier.pending) {
    fail("missing wait: ", count, " arrivals at an mbarrier that expects ", barrier.pending);
  }
  barrier.pending -= count;
  actor.release(barrier.gathering);
  barrier.end_phase_if_complete();
}

void Mbarriers::add_load(const Actor& actor, uint32_t address, PendingLoad load) {
  use(actor, address).loads.push_back(std::move(load));
}

bool Mbarriers::try_wait(Actor& actor, uint32_t address, uint32_t parity) {
  Mbarrier& barrier = use(actor, address);
  if (parity > 1) fail("a parity must be 0 or 1");
  for (; barrier.parity == parity && barrier.pending == 0 && !barrier.loads.empty();
       barrier.loads.pop_front()) {
    barrier.loads.front().land(barrier.tma);
    barrier.pending_bytes -= barrier.loads.front().bytes;
    barrier.tma.release(barrier.gathering);
    barrier.end_phase_if_complete();
  }
  if (barrier.parity == parity) return false;
  actor.clock.join(barrier.ended);
  return true;
}

void Mbarriers::require_no_loads() const {
  for (const auto& [address, barrier] : barriers_) {
    if (!barrier.loads.empty()) fail("missing wait: the block exits with a TMA load in flight");
  }
}

}  // namespace emulator

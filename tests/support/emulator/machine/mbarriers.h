// A block's mbarriers. A phase ends when its pending arrivals and pending bytes are both zero.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "machine/shared_memory.h"

namespace emulator {

// A TMA load. It lands only when a wait needs it to.
struct PendingLoad {
  uint32_t bytes;
  std::function<void(const Actor& finisher)> land;
};

class Mbarriers {
 public:
  explicit Mbarriers(SharedMemory& shared) : shared_(shared) {}

  void clear() { barriers_.clear(); }

  void initialize(const Actor& actor, uint32_t address, uint32_t count);
  void invalidate(const Actor& actor, uint32_t address);
  void expect_bytes(const Actor& actor, uint32_t address, uint32_t bytes);
  void arrive(Actor& actor, uint32_t address, uint32_t count);
  void add_load(const Actor& actor, uint32_t address, PendingLoad load);

  // Whether the phase of this parity has ended. If so, the actor learns what came before its end.
  bool try_wait(Actor& actor, uint32_t address, uint32_t parity);

  void require_no_loads() const;

 private:
  struct Mbarrier {
    Actor tma;
    bool valid = false;
    uint32_t count = 0, pending = 0, parity = 0;
    int64_t pending_bytes = 0;
    Clock gathering = {}, ended = {};
    std::deque<PendingLoad> loads = {};

    void end_phase_if_complete();
  };

  Mbarrier& use(const Actor& actor, uint32_t address);
  void overwrite(const Actor& actor, uint32_t address);

  SharedMemory& shared_;
  std::map<uint32_t, Mbarrier> barriers_;
};

}  // namespace emulator

// Named barriers, mbarriers and the proxy fence.
#include "instructions/decoder.h"
#include "machine/block.h"

namespace emulator {
namespace {

void warp_barrier(Decoder& d) {
  d.require({"sync"});
  if (LaneMask(d.constant(0)) != kAllLanes) d.refuse();
  d.emit_collective([](Warp&, LaneMask) {});
}

void named_barrier(Decoder& d) {
  const bool waits = d.take("sync"), counted = d.operand_count() > 1;
  if (!waits && !(d.take("arrive") && counted)) d.refuse();
  d.emit_collective([=, id = d.slot(0), count = d.slot(counted)](Warp& warp, LaneMask lanes) {
    const uint32_t threads = counted ? warp.uniform(count, lanes) : NamedBarriers::kWholeBlock;
    if (counted && (threads == 0 || threads % kWarpSize != 0)) {
      fail("a barrier counts whole warps, and cannot count ", threads, " threads");
    }
    warp.block.barriers.arrive(warp.actor, warp.uniform(id, lanes), threads / kWarpSize, waits);
  });
  d.emit_wait([](Warp& warp, LaneMask) { return !warp.block.barriers.holds(warp.actor); });
}

// Calls action(the mbarriers, the actor, the address, the value of `operand`) for each lane.
template <typename Action>
void on_mbarrier(Decoder& d, Address address, Slot operand, Action action) {
  d.emit([=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      std::invoke(action, warp.block.mbarriers, warp.actor, address.of(warp, lane),
                  warp[operand][lane]);
    });
  });
}

// The state that `arrive` returns is left as it was, because only waits on a parity are known.
void arrive(Decoder& d) {
  d.slot(0);
  const Address address = d.address(1);
  const bool expects = d.take("expect_tx");
  if (expects) on_mbarrier(d, address, d.slot(2), &Mbarriers::expect_bytes);
  const Slot count = !expects && d.operand_count() > 2 ? d.slot(2) : d.slot_holding(1);
  on_mbarrier(d, address, count, &Mbarriers::arrive);
}

// A wait that would fail blocks instead, so that spinning for ever shows as deadlock.
void try_wait(Decoder& d) {
  d.require({"parity"});
  d.emit_wait([address = d.address(1), parity = d.slot(2)](Warp& warp, LaneMask lanes) {
    bool ended = true;
    for_each_lane(lanes, [&](int lane) {
      ended = ended &&
              warp.block.mbarriers.try_wait(warp.actor, address.of(warp, lane), warp[parity][lane]);
    });
    return ended;
  });
  d.emit([done = d.slot(0)](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { warp[done][lane] = true; });
  });
}

void mbarrier(Decoder& d) {
  d.require({"shared", "b64"});
  if (d.take("arrive")) return arrive(d);
  if (d.take("try_wait")) return try_wait(d);
  if (d.take("init")) return on_mbarrier(d, d.address(0), d.slot(1), &Mbarriers::initialize);
  d.require({"inval"});
  on_mbarrier(d, d.address(0), d.slot_holding(0),
              [](Mbarriers& all, Actor& actor, uint32_t address, uint32_t) {
                all.invalidate(actor, address);
              });
}

void proxy_fence(Decoder& d) {
  d.take("shared");
  d.emit([](Warp& warp, LaneMask) { warp.actor.fence_proxy(); });
}

const Opcodes kOpcodes{{"bar", named_barrier},
                       {"barrier", named_barrier},
                       {"bar.warp", warp_barrier},
                       {"mbarrier", mbarrier},
                       {"fence.proxy.async", proxy_fence}};

}  // namespace
}  // namespace emulator

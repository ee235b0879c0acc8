// Branches, exits, shuffles and electing a lane.
#include "instructions/decoder.h"
#include "machine/block.h"

namespace emulator {
namespace {

void branch(Decoder& d) {
  d.take("uni");
  d.emit({.flow = Instruction::Flow::kBranch, .target = d.label(0)});
}

void leave(Decoder& d) { d.emit({.flow = Instruction::Flow::kExit}); }

void trap(Decoder& d) {
  d.emit([](Warp&, LaneMask lanes) {
    if (lanes) fail("trap");
  });
}

// The manual leaves open which lane is elected, but it is always the same one.
void elect(Decoder& d) {
  d.require({"sync"});
  if (LaneMask(d.constant(1)) != kAllLanes) d.refuse();
  d.emit_collective([targets = d.slots(0, 2)](Warp& warp, LaneMask lanes) {
    const int leader = std::countr_zero(lanes);
    warp[targets[0]].fill(leader);
    for (int lane = 0; lane < kWarpSize; ++lane) warp[targets[1]][lane] = lane == leader;
  });
}

// Over the whole warp only, with no segments.
void shuffle(Decoder& d) {
  d.require({"sync", "b32"});
  const bool butterfly = d.take("bfly");
  if (!butterfly) d.require({"idx"});
  // The value, and perhaps whether the lane was valid.
  const std::vector<Slot> targets = d.slots(0);
  d.emit_collective([=, value = d.slot(1), operand = d.slot(2), clamp = d.slot(3),
                     members = d.slot(4)](Warp& warp, LaneMask lanes) {
    if (lanes != kAllLanes || LaneMask(warp[members][0]) != kAllLanes ||
        uint32_t(warp[clamp][0]) != 31) {
      fail("shuffles within part of a warp are not modelled");
    }
    const Register values = warp[value];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      warp[targets[0]][lane] = values[(warp[operand][lane] ^ (butterfly ? lane : 0)) % kWarpSize];
    }
    if (targets.size() > 1) warp[targets[1]].fill(true);
  });
}

const Opcodes kOpcodes{{"bra", branch}, {"ret", leave},   {"exit", leave},
                       {"trap", trap},  {"elect", elect}, {"shfl", shuffle}};

}  // namespace
}  // namespace emulator

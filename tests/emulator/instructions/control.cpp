// Branches, exits, the block barrier and shuffles.
#include "instructions/decoder.h"
#include "machine/block.h"

namespace emulator {
namespace {

void branch(Decoder& d) {
  d.take("uni");
  d.emit({.flow = Instruction::Flow::kBranch, .target = d.label(0)});
}

void leave(Decoder& d) { d.emit({.flow = Instruction::Flow::kExit}); }

void barrier(Decoder& d) {
  d.require({"sync"});
  if (d.constant(0) != 0) d.refuse();
  d.emit_collective([](Warp& warp, LaneMask) { warp.block.arrive_at_barrier(warp); });
  d.emit_wait([](Warp& warp, LaneMask) { return warp.block.has_passed_barrier(warp); });
}

// Over the whole warp only, with no segments.
void shuffle(Decoder& d) {
  d.require({"sync", "b32"});
  const bool butterfly = d.take("bfly");
  if (!butterfly) d.require({"idx"});
  const std::vector<Slot> targets =
      d.slots(0);  // the value, and perhaps whether the lane was valid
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

const Opcodes kOpcodes{
    {"bra", branch}, {"ret", leave}, {"exit", leave}, {"bar", barrier}, {"shfl", shuffle}};

}  // namespace
}  // namespace emulator

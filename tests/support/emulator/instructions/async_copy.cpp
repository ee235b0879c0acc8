// cp.async. The data lands as late as the program allows.
#include <cstring>

#include "instructions/decoder.h"
#include "machine/block.h"

namespace emulator {
namespace {

void start_copy(Decoder& d) {
  const std::string_view cache = d.take_any({"ca", "cg"});
  d.require({"shared", "global"});
  const Address target = d.address(0), source = d.address(1);
  const uint32_t size = d.constant(2);
  if (size != 16 && (cache != "ca" || (size != 4 && size != 8))) d.refuse();
  const Slot source_sizes = d.slot(d.operand_count() > 3 ? 3 : 2);

  d.emit([=](Warp& warp, LaneMask lanes) {
    const Register to = target.in_shared(warp), from = source.of(warp);
    LaneMask reading = 0;
    for_each_lane(lanes, [&](int lane) {
      const uint32_t source_size = warp[source_sizes][lane];
      if (source_size != 0 && source_size != size) fail("partial copies are not modelled");
      require_aligned("global", from[lane], size);
      const char* data = source_size ? global_memory().locate(from[lane], size) : nullptr;
      warp.block.shared.start_async_write(warp.actor, to[lane], size);
      warp.copies.add(lane, {uint32_t(to[lane]), size, data});
      reading |= LaneMask{data != nullptr} << lane;
    });
    warp.block.tally.shared(to, lanes, size);
    warp.block.tally.global(from, reading, size, false);
  });
}

void commit_group(Warp& warp, LaneMask lanes) { warp.copies.commit(lanes); }

Action wait_group(uint32_t newest) {
  return [=](Warp& warp, LaneMask lanes) {
    warp.copies.wait(lanes, newest, [&](const PendingCopy& copy) {
      char* target =
          warp.block.shared.finish_async_write(warp.actor.id, warp.actor, copy.target, copy.size);
      copy.source ? std::memcpy(target, copy.source, copy.size) : std::memset(target, 0, copy.size);
    });
  };
}

void copy(Decoder& d) {
  if (d.take("commit_group")) return d.emit(commit_group);
  if (d.take("wait_group")) return d.emit(wait_group(d.constant(0)));
  start_copy(d);
}

const Opcodes kOpcodes{{"cp.async", copy}};

}  // namespace
}  // namespace emulator

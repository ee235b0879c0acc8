// cp.async. The target is poisoned at once and the data lands as late as the program allows, so
// that both reading too early and overwriting too early give NaN.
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
    for_each_lane(lanes, [&](int lane) {
      const uint32_t source_size = warp[source_sizes][lane];
      if (source_size != 0 && source_size != size) fail("partial copies are not modelled");
      const uint64_t from = source.of(warp, lane);
      require_aligned("global", from, size);
      char* to = warp.block.shared.locate(target.of(warp, lane), size);
      warp.copies.push_back({lane, warp.committed_groups[lane], to,
                             source_size ? global_memory().locate(from, size) : nullptr, size});
      std::memset(to, kPoison, size);
    });
  });
}

void commit_group(Warp& warp, LaneMask lanes) {
  for_each_lane(lanes, [&](int lane) { ++warp.committed_groups[lane]; });
}

// Completes all but the `pending` newest committed groups of each lane.
Action wait_group(uint32_t pending) {
  return [=](Warp& warp, LaneMask lanes) {
    std::erase_if(warp.copies, [&](const PendingCopy& copy) {
      const bool due =
          (lanes >> copy.lane & 1) && copy.group + pending < warp.committed_groups[copy.lane];
      if (!due) return false;
      copy.source ? std::memcpy(copy.target, copy.source, copy.size)
                  : std::memset(copy.target, 0, copy.size);
      return true;
    });
  };
}

void copy(Decoder& d) {
  d.require({"async"});
  if (d.take("commit_group")) return d.emit(commit_group);
  if (d.take("wait_group")) return d.emit(wait_group(d.constant(0)));
  if (!d.take("wait_all")) return start_copy(d);
  d.emit(commit_group);
  d.emit(wait_group(0));
}

const Opcodes kOpcodes{{"cp", copy}};

}  // namespace
}  // namespace emulator

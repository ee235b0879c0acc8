#include "machine/race_detector.h"

#include "fault.h"

namespace emulator {
namespace {

uint16_t bytes_in_cell(uint32_t address, size_t size) {
  return ((1 << size) - 1) << address % kCellBytes;
}

const char* kind(Access access) { return access.writes ? "write" : "read"; }

}  // namespace

void RaceDetector::clear() {
  for (const uint32_t cell : used_cells_) cells_[cell].clear();
  used_cells_.clear();
}

void RaceDetector::check(const Record& earlier, const Record& now, const Clock& clock,
                         bool same_value) {
  const auto report = [&](const char* fault, const auto&... reason) {
    const std::string author =
        earlier.actor < kMostWarps ? join("warp ", int{earlier.actor}) : "TMA";
    fail(fault, ": this ", kind(now), " of shared memory meets a ", kind(earlier), " by ", author,
         " at PTX line ", earlier.line, ", ", reason...);
  };
  if (earlier.in_flight) report("missing wait", "which is still in flight");
  if (earlier.epoch > clock.seen[earlier.actor] && !(same_value && earlier.writes)) {
    report("race", "with no barrier between them");
  }
  if (now.writes || !now.async_proxy) return;
  if (!earlier.async_proxy && earlier.epoch > clock.fenced[earlier.actor]) {
    report("missing proxy fence", "with no fence.proxy.async between them");
  }
  if (earlier.async_proxy && earlier.swizzle != now.swizzle) {
    report("wrong swizzle", "which had ", int{earlier.swizzle}, " bytes and not ",
           int{now.swizzle});
  }
}

void RaceDetector::record(const Actor& actor, Access access, uint32_t address, size_t size,
                          bool same_value) {
  const Record now{access, uint8_t(actor.id), bytes_in_cell(address, size), actor.epoch(),
                   actor.line};
  std::vector<Record>& cell = cells_[address / kCellBytes];
  if (cell.empty()) used_cells_.push_back(address / kCellBytes);
  for (Record& earlier : cell) {
    if (!(earlier.bytes & now.bytes)) continue;
    if (earlier.writes || now.writes) check(earlier, now, actor.clock, same_value);
    const bool own_read = !earlier.writes && !earlier.in_flight && earlier.actor == now.actor;
    if (now.writes || own_read) earlier.bytes &= ~now.bytes;
  }
  std::erase_if(cell, [](const Record& record) { return record.bytes == 0; });
  cell.push_back(now);
}

void RaceDetector::finish(int issuer, const Actor& finisher, bool writes, uint32_t address,
                          size_t size) {
  Record& record = *std::ranges::find_if(cells_[address / kCellBytes], [&](const Record& r) {
    return r.in_flight && r.actor == issuer && r.writes == writes &&
           r.bytes == bytes_in_cell(address, size);
  });
  record.in_flight = false;
  record.actor = finisher.id;
  record.epoch = finisher.epoch();
}

}  // namespace emulator

#include "machine/tally.h"

#include <algorithm>
#include <vector>

namespace emulator {
namespace {

constexpr uint64_t kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

uint32_t bytes_in_sector(uint64_t address, size_t size) {
  return ((uint64_t{1} << size) - 1) << address % kSectorBytes;
}

// The distinct units of `unit_bytes` in which the lanes' accesses begin.
std::vector<uint64_t> units(const Register& addresses, LaneMask lanes, uint64_t unit_bytes) {
  std::vector<uint64_t> found;
  for_each_lane(lanes, [&](int lane) { found.push_back(addresses[lane] / unit_bytes); });
  std::ranges::sort(found);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

}  // namespace

// A pass serves the whole warp, half of it for 8 bytes a lane, or a quarter for 16. It takes as
// many turns as the busiest bank has distinct words. Accesses are aligned, so two of them share
// either all their banks or none.
void Tally::shared(const Register& addresses, LaneMask lanes, size_t size) {
  if (!enabled_) return;
  const uint64_t unit = std::max(size, kBankBytes), pass_lanes = kBanks * kBankBytes / unit;
  for (int first = 0; first < kWarpSize; first += pass_lanes) {
    const LaneMask served = lanes & kAllLanes >> (kWarpSize - pass_lanes) << first;
    if (served == 0) continue;
    int turns[kBanks] = {};
    for (const uint64_t index : units(addresses, served, unit)) ++turns[index % pass_lanes];
    ++counts_.shared_passes;
    counts_.bank_conflicts += std::ranges::max(turns) - 1;
  }
}

void Tally::global(const Register& addresses, LaneMask lanes, size_t size, bool writes) {
  if (!enabled_ || lanes == 0) return;
  counts_.global_bytes += kSectorBytes * units(addresses, lanes, kSectorBytes).size();
  // A load of one address by the whole warp fetches a flag or a length, and is no part of a tile.
  counts_.narrow_global_loads += !writes && size < 16 && units(addresses, lanes, size).size() > 1;
  for_each_lane(lanes, [&](int lane) {
    touched_[writes][addresses[lane] / kSectorBytes] |= bytes_in_sector(addresses[lane], size);
  });
}

void Tally::global_run(uint64_t address, size_t size, bool writes) {
  for (size_t part; enabled_ && size > 0; address += part, size -= part) {
    part = std::min(size, kSectorBytes - address % kSectorBytes);
    counts_.global_bytes += kSectorBytes;
    touched_[writes][address / kSectorBytes] |= bytes_in_sector(address, part);
  }
}

void Tally::add(const Tally& other) {
  for (const auto field : {&Counts::shared_passes, &Counts::bank_conflicts, &Counts::global_bytes,
                           &Counts::narrow_global_loads, &Counts::tensor_core_operations}) {
    counts_.*field += other.counts_.*field;
  }
  for (const bool writes : {false, true}) {
    for (const auto& [sector, bytes] : other.touched_[writes]) touched_[writes][sector] |= bytes;
  }
}

Counts Tally::counts() const {
  Counts counts = counts_;
  for (const auto& sectors : touched_) {
    for (const auto& [sector, bytes] : sectors) counts.fewest_global_bytes += std::popcount(bytes);
  }
  return counts;
}

}  // namespace emulator

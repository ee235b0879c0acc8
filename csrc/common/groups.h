// Which heads share a KV head. A group's heads are neighbours, and pruning can leave groups of
// different sizes.
#pragma once

#include "common/params.h"

namespace attnhead {

constexpr int kMaxUnevenHeads = 64;  // Problem::group_ends has a bit for each but the last

ATTNHEAD_INLINE int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// For kernels that take only even groups.
ATTNHEAD_INLINE int group_size(const Problem& p) { return p.q.heads / p.k.heads; }

template <typename Params>
ATTNHEAD_INLINE int kv_head_of(const Params& p, int head) {
  if (p.group_ends == 0) return head / p.largest_group;
  return count_bits(p.group_ends & ((uint64_t{1} << head) - 1));
}

ATTNHEAD_INLINE Range group_of(const Problem& p, int kv_head) {
  if (p.group_ends == 0) return {kv_head * p.largest_group, (kv_head + 1) * p.largest_group};
  Range group{0, 0};
  ATTNHEAD_ROLLED
  for (int head = 0; head < p.q.heads; ++head) {
    const int own = kv_head_of(p, head);
    group.begin += own < kv_head, group.end += own <= kv_head;
  }
  return group;
}

}  // namespace attnhead

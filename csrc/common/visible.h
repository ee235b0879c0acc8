// Which keys a query sees, before any mask tensor. Every back end asks here.
#pragma once

#include "common/tensor.h"

namespace attnhead {

// The keys below `end`, less those between the kept first keys and the window.
struct SeenKeys {
  int end;
  Range gap;

  ATTNHEAD_INLINE int begin() const { return gap.begin == 0 ? gap.end : 0; }
  ATTNHEAD_INLINE bool contains(int key) const { return key < end && !gap.contains(key); }
};

// Query i sees key j when lowest <= j - i <= highest, or when j < kept and j - i <= kept_highest.
struct Visible {
  static constexpr int kUnbounded = 2 * kMaxLength;

  int queries, keys;
  int position;  // of the first query, among the keys
  int lowest, highest, kept, kept_highest;

  // A negative side of the window is unbounded.
  ATTNHEAD_INLINE static Visible of(int queries, int keys, int position, bool causal,
                                    int64_t left = -1, int64_t right = -1, int keep_first = 0) {
    const int limit = causal ? position : kUnbounded;
    const int lowest = left < 0 || left >= kUnbounded ? -kUnbounded : position - int(left);
    const int highest = right < 0 || right >= kUnbounded ? kUnbounded : position + int(right);
    return {queries,
            keys,
            position,
            larger(lowest, -kUnbounded),
            smaller(highest, limit),
            clamp(keep_first, 0, keys),
            limit};
  }

  // The keys that at least one of these queries sees.
  ATTNHEAD_INLINE SeenKeys keys_seen_by(Range some_queries) const {
    const int kept_end = clamp(some_queries.end + kept_highest, 0, kept);
    return {clamp(some_queries.end + highest, kept_end, keys),
            {kept_end, clamp(some_queries.begin + lowest, kept_end, keys)}};
  }

  ATTNHEAD_INLINE SeenKeys keys_seen_by(int query) const {
    return keys_seen_by({query, query + 1});
  }

  // The queries that see at least one of these keys, which start before the last key.
  ATTNHEAD_INLINE Range queries_seeing(Range some_keys) const {
    const Range seeing = some_keys.begin < kept
                             ? Range{some_keys.begin - kept_highest, queries}
                             : Range{some_keys.begin - highest, some_keys.end - lowest};
    return seeing.clipped({0, queries});
  }

  // Whether a key of the tile lies past a query's last one, or in a query's gap. Only tiles on an
  // edge need hiding.
  ATTNHEAD_INLINE bool on_late_edge(Range some_queries, Range some_keys) const {
    return some_keys.end > keys_seen_by(some_queries.begin).end;
  }
  ATTNHEAD_INLINE bool on_early_edge(Range some_queries, Range some_keys) const {
    return some_keys.end > kept && some_keys.begin < some_queries.end - 1 + lowest;
  }
  ATTNHEAD_INLINE bool on_edge(Range some_queries, Range some_keys) const {
    return on_late_edge(some_queries, some_keys) || on_early_edge(some_queries, some_keys);
  }
};

}  // namespace attnhead

// Which keys a query sees, before any mask tensor. Every back end asks here.
#pragma once

#include "common/range.h"

namespace attnhead {

// Query i sees key j when j <= i + diagonal. Without a causal limit, diagonal is `keys`.
struct Visible {
  int queries, keys, diagonal;

  // The keys that at least one of these queries sees.
  ATTNHEAD_INLINE Range keys_seen_by(Range some_queries) const {
    return {0, clamp(some_queries.end + diagonal, 0, keys)};
  }

  ATTNHEAD_INLINE Range keys_seen_by(int query) const { return keys_seen_by({query, query + 1}); }

  // The queries that see at least one of these keys.
  ATTNHEAD_INLINE Range queries_seeing(Range some_keys) const {
    return {clamp(some_keys.begin - diagonal, 0, queries), queries};
  }

  // Whether the tile has a hidden pair, or hangs over the last key. Only such tiles need hiding.
  ATTNHEAD_INLINE bool on_edge(Range some_queries, Range some_keys) const {
    return some_keys.end > keys_seen_by(some_queries.begin).end;
  }
};

}  // namespace attnhead

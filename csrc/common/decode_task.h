// How decoding is cut into tasks, on every back end.
#pragma once

#include "common/head.h"

namespace attnhead {

constexpr int kDecodeRows = 64, kDecodeKeys = 64;

// A row is one query of one head. A task has up to kDecodeRows rows that share a KV head, and every
// splits-th tile of its keys. So the splits are even, whatever the length, window or mask.
struct DecodeTask {
  int split, kv_head;
  Range rows;  // of the group: head by head, and in each query by query
  int64_t batch;

  ATTNHEAD_INLINE static int group_rows(const Problem& p) { return group_size(p) * p.q.rows; }

  ATTNHEAD_INLINE static int64_t count(const DecodeParams& p) {
    return p.k.batches * p.k.heads * p.splits * ceil_div(group_rows(p), kDecodeRows);
  }

  template <typename Index>
  ATTNHEAD_INLINE DecodeTask(const DecodeParams& p, Index index) {
    const int row_tile = take_digit(index, ceil_div(group_rows(p), kDecodeRows));
    rows = tile_at(row_tile, kDecodeRows, group_rows(p));
    split = take_digit(index, p.splits);
    kv_head = take_digit(index, p.k.heads);
    batch = index;
  }

  // `row` counts from the task's first.
  ATTNHEAD_INLINE int head(const Problem& p, int row) const {
    return kv_head * group_size(p) + (rows.begin + row) / p.q.rows;
  }
  ATTNHEAD_INLINE int query(const Problem& p, int row) const {
    return (rows.begin + row) % p.q.rows;
  }
  ATTNHEAD_INLINE Range heads(const Problem& p) const {
    return {head(p, 0), head(p, rows.size() - 1) + 1};
  }

  // [1, value dim + 2]
  ATTNHEAD_INLINE Matrix partial(const DecodeParams& p, int row) const {
    const int index = query(p, row) * p.splits + split;
    return p.partials.matrix(batch, head(p, row)).slice_rows({index, index + 1});
  }

  // The first key of the task's next live tile after the one at `key`, or LiveTiles::kNone.
  ATTNHEAD_INLINE int next_keys(const DecodeParams& p, const LiveTiles& live, int key) const {
    const int step = p.splits * kDecodeKeys;
    return live.next_keys({0, p.q.rows}, key + step, kDecodeKeys, step);
  }
  ATTNHEAD_INLINE int first_keys(const DecodeParams& p, const LiveTiles& live) const {
    return next_keys(p, live, (split - p.splits) * kDecodeKeys);
  }
};

}  // namespace attnhead

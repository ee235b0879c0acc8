// One head of one sequence, with every option resolved for it.
#pragma once

#include "common/groups.h"
#include "common/kv_rows.h"
#include "common/sparse_mask.h"

namespace attnhead {

ATTNHEAD_INLINE Visible visible_to(const Problem& p, const Sequence& sequence, int head) {
  int64_t left = p.left, right = p.right;
  if (p.windows.present()) {
    const Matrix window = p.windows.matrix(sequence.batch, head);
    left = window.integer(0), right = window.integer(1);
  }
  const int position = p.from_start ? 0 : sequence.keys() - sequence.queries();
  return Visible::of(sequence.queries(), sequence.keys(), position, p.causal, left, right,
                     p.keep_first);
}

// The tiles of scores that have a visible pair. Kernels visit no others.
struct LiveTiles {
  static constexpr int kNone = -1;

  Visible visible;
  MaskSummary summary;
  Range unmasked;  // keys for which the summary need not be asked

  // What at least one of these heads sees.
  ATTNHEAD_INLINE LiveTiles(const Problem& p, const Sequence& sequence, Range heads)
      : visible(visible_to(p, sequence, heads.begin)),
        summary{p.mask_summary.matrix(sequence.batch, heads.begin), p.mask_summary.head_stride,
                p.mask_summary.head_stride == 0 ? 1 : heads.size()},
        unmasked{0, summary.cells.present() ? 0 : Visible::kUnbounded} {
    ATTNHEAD_ROLLED
    for (int head = heads.begin + 1; head < heads.end && p.windows.present(); ++head) {
      const Visible other = visible_to(p, sequence, head);
      visible.lowest = smaller(visible.lowest, other.lowest);
      visible.highest = larger(visible.highest, other.highest);
    }
  }

  // For one head. Padding then costs nothing in the tiles that it does not reach.
  ATTNHEAD_INLINE void find_unmasked_keys(const Problem& p) {
    if (p.has_key_mask) unmasked = summary.first_unmasked_keys();
  }

  ATTNHEAD_INLINE bool is_unmasked(Range keys) const {
    return unmasked.begin <= keys.begin && keys.end <= unmasked.end;
  }

  // Whether any pair of the tile may be hidden.
  ATTNHEAD_INLINE bool has_edge(Range queries, Range keys) const {
    return visible.on_edge(queries, keys) || !is_unmasked(keys);
  }

  // The first live tile of `size` keys among those that start at key, key + step, and so on.
  ATTNHEAD_INLINE int next_keys(Range queries, int key, int size, int step) const {
    const SeenKeys seen = visible.keys_seen_by(queries);
    for (;;) {
      if (key >= seen.gap.begin) key = first_reaching(seen.gap.end, key, size, step);
      if (key >= seen.end) return kNone;
      if (is_unmasked({key, key + size})) return key;
      const int hidden_until = summary.hidden_until<false>(queries, {key, key + size});
      if (hidden_until == 0) return key;
      key = first_reaching(hidden_until, key + step, size, step);
    }
  }

  // The same for tiles of queries.
  ATTNHEAD_INLINE int next_queries(Range keys, int query, int size, int step) const {
    const Range seeing = visible.queries_seeing(keys);
    if (seeing.empty()) return kNone;
    for (int hidden_until = seeing.begin;; query += step) {
      query = first_reaching(hidden_until, query, size, step);
      if (query >= seeing.end) return kNone;
      if (is_unmasked(keys)) return query;
      hidden_until = summary.hidden_until<true>({query, query + size}, keys);
      if (hidden_until == 0) return query;
    }
  }

 private:
  // The first of the tiles at start, start + step, and so on, that does not end before `index`.
  ATTNHEAD_INLINE static int first_reaching(int index, int start, int size, int step) {
    const int lacking = index + 1 - (start + size);
    return lacking > 0 ? start + round_up<unsigned>(lacking, step) : start;
  }
};

// See dropout.h.
struct Dropout {
  uint64_t seed = 0;
  uint32_t threshold = 0;

  // The seed decides which way the threshold rounds, so any rate is exact on average.
  ATTNHEAD_INLINE Dropout(const Problem& p, int64_t batch, int head) {
    if (!p.seeds.present()) return;
    seed = p.seeds.matrix(batch, head).at<int64_t>(0, 0);
    threshold = (p.dropout_rate + (seed & 0xffff)) >> 16;
  }
};

template <typename A>
ATTNHEAD_INLINE A value_or(const Tensor& per_head, int64_t batch, int head, A otherwise) {
  return per_head.present() ? per_head.matrix(batch, head).at<A>(0, 0) : otherwise;
}

template <typename A>
ATTNHEAD_INLINE A sink_of(const Problem& p, int64_t batch, int head) {
  return value_or<A>(p.sinks, batch, head, -INFINITY);
}

template <typename A, typename Kv = KvRows>
struct Head : LiveTiles {
  Matrix q;  // only the sequence's own rows
  Kv k, v;
  Matrix mask;
  Dropout dropout;
  A slope, sink;

  ATTNHEAD_INLINE Head(const Problem& p, const Sequence& sequence, int head)
      : LiveTiles(p, sequence, {head, head + 1}),
        q(sequence.per_query(p.q, head)),
        k(p.k, sequence, kv_head_of(p, head)),
        v(p.v, sequence, kv_head_of(p, head)),
        mask(p.mask.matrix(sequence.batch, head)),
        dropout(p, sequence.batch, head),
        slope(value_or<A>(p.slopes, sequence.batch, head, 0)),
        sink(sink_of<A>(p, sequence.batch, head)) {}
};

// The same for one query, for kernels whose rows belong to several heads.
template <typename A>
struct Query {
  SeenKeys seen;
  int position;
  A slope;
  const char* mask_row;  // of a sparse mask, that of its cells
  int row_in_cell;

  ATTNHEAD_INLINE static Query of(const Problem& p, const Sequence& sequence, int head, int query) {
    const Visible visible = visible_to(p, sequence, head);
    return {visible.keys_seen_by(query), visible.position + query,
            value_or<A>(p.slopes, sequence.batch, head, 0),
            p.mask.matrix(sequence.batch, head)
                .address(has_sparse_mask(p) ? query / kCellQueries : query, 0),
            query % kCellQueries};
  }

  // [1, keys]
  ATTNHEAD_INLINE Matrix mask(const Problem& p) const {
    return {const_cast<char*>(mask_row), 0, p.mask.column_stride, 1, p.mask.columns, p.mask.dtype};
  }

  ATTNHEAD_INLINE bool sparse_mask_shows(const Problem& p, unsigned key) const {
    return shown_in_cell(p, mask(p), row_in_cell, key) >> key % kCellKeys & 1;
  }
};

}  // namespace attnhead

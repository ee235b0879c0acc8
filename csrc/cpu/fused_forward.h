// Fused attention, forward.
#pragma once

#include "cpu/fused_scores.h"

namespace attnhead::cpu {
namespace {

// A row keeps its shift until a score passes it by this much, so the output is seldom rescaled.
constexpr int kShiftMargin = 4;

// Turns one tile's scores into weights, and brings the running sums to the new shift.
// scores: [keys, queries]; state: [2, queries], shift and sum; out: [value dim, queries].
template <typename A>
__attribute__((flatten, noinline)) void update_softmax(const Tile<A> scores, const Tile<A> state,
                                                       const Tile<A> out) {
  for (int query = 0; query < scores.columns; query += kLanes<A>) {
    const auto score = [&](int key) -> Vector<A>& { return scores.vector(key, query); };
    const Vector<A> old_max = state.vector(kShiftRow, query);
    Vector<A> new_max = old_max;
    int key = 0;
    for (; key + 4 <= scores.rows; key += 4) {  // as a tree: one chain would wait on itself
      new_max = maximum(new_max, maximum(maximum(score(key), score(key + 1)),
                                         maximum(score(key + 2), score(key + 3))));
    }
    for (; key < scores.rows; ++key) new_max = maximum(new_max, score(key));
    new_max = new_max > old_max + kShiftMargin ? new_max : old_max;
    const Vector<A> shift = softmax_shift(new_max), shrink = exp_of<A>(old_max - shift);
    if (any_lane<A>(new_max != old_max && old_max != -INFINITY)) {
#pragma GCC unroll 4
      for (int row = 0; row < out.rows; ++row) out.vector(row, query) *= shrink;
    }

    const Vector<A> sum = for_each_exp<A>(
        scores.rows, [&](int key) { return score(key) - shift; },
        [&](int key, Vector<A> weight) { score(key) = weight; });
    state.vector(kShiftRow, query) = new_max;
    state.vector(kSumRow, query) = multiply_add(state.vector(kSumRow, query), shrink, sum);
  }
}

// A task is one tile of one head's queries. Its size changes no result.
template <typename A>
class ForwardWorker {
 public:
  // Large tiles read K and V fewer times. Small ones leave threads less idle at the end.
  static int query_tile(const AttentionParams& p, int threads) {
    int size = 256;
    while (size > kPanel<A> && (size / 2 >= p.q.rows || tasks(p, size) < threads * size / 8)) {
      size /= 2;
    }
    return size;
  }

  static int64_t tasks(const AttentionParams& p, int query_tile) {
    return p.q.batches * p.q.heads * ceil_div(p.q.rows, query_tile);
  }

  ForwardWorker(const AttentionParams& params, int query_tile)
      : p_(params),
        query_tile_(query_tile),
        scorer_(params, query_tile),
        scores_(kKeyTile, kPanel<A>),
        v_(std::min(kKeyTile, p_.v.rows), p_.v.columns),
        out_(p_.v.columns, query_tile),
        state_(2, query_tile) {}

  void run(int64_t task) {
    const Place place = place_of(task);
    const int64_t batch = place.batch;
    const int head = place.head;
    const Range queries = place.queries;
    const Tile<A> out = out_.tile(p_.v.columns, queries.size());
    const Tile<A> state = state_.tile(2, queries.size());
    out.fill(0);
    state.slice_rows({kShiftRow, kShiftRow + 1}).fill(-INFINITY);
    state.slice_rows({kSumRow, kSumRow + 1}).fill(0);
    scorer_.load_queries(batch, head, queries);
    const Matrix values = p_.v.shared_matrix(batch, head, p_.q.heads);
    const Matrix result = p_.out.matrix(batch, head).slice_rows(queries);
    const Place next = place_of(std::min(task + 1, tasks(p_, query_tile_) - 1));
    queries_ahead_.expect({result, p_.q.matrix(next.batch, next.head).slice_rows(next.queries)});

    const Range all_seen = p_.visible.keys_seen_by(queries);
    for (const Range keys : Tiles{all_seen, kKeyTile}) {
      if (keys.end < all_seen.end) {
        expect_keys(batch, head, keys.following(kKeyTile, all_seen.end));
      } else {
        expect_keys(next.batch, next.head, tile_at(0, kKeyTile, p_.k.rows));
      }
      scorer_.load_keys(keys);
      const Tile<A> v = left_tile(values.slice_rows(keys), v_);
      for_each_panel<A>(p_.visible, keys, queries, [&](Range seen, Range panel) {
        const Range lanes = panel.within(queries);
        const Tile<A> scores = scores_.tile(seen.size(), panel.size());
        scorer_.compute(seen, panel, scores, keys_ahead_);
        update_softmax(scores, state.slice_columns(lanes), out.slice_columns(lanes));
        multiply_onto(transposed(v.slice_rows(seen.within(keys))), scores, out.slice_columns(lanes),
                      queries_ahead_);
      });
    }

    normalize(state, out);
    unpack(out, result.transposed());
    unpack(state, p_.row_state.matrix(batch, head).slice_rows(queries).transposed());
  }

 private:
  struct Place {
    int64_t batch;
    int head;
    Range queries;
  };

  Place place_of(int64_t task) const {
    // Last tile first: under a causal limit it is the longest.
    const int tiles = ceil_div(p_.q.rows, query_tile_);
    const Range queries = tile_at(tiles - 1 - take_digit(task, tiles), query_tile_, p_.q.rows);
    const int head = take_digit(task, p_.q.heads);
    return {task, head, queries};
  }

  void expect_keys(int64_t batch, int head, Range keys) {
    keys_ahead_.expect({p_.k.shared_matrix(batch, head, p_.q.heads).slice_rows(keys),
                        p_.v.shared_matrix(batch, head, p_.q.heads).slice_rows(keys)});
  }

  static void normalize(const Tile<A> state, const Tile<A> out) {
    for (int query = 0; query < out.columns; query += kLanes<A>) {
      state.vector(kShiftRow, query) = softmax_shift(state.vector(kShiftRow, query));
      const Vector<A> normalizer = softmax_normalizer(state.vector(kSumRow, query));
      for (int row = 0; row < out.rows; ++row) out.vector(row, query) *= normalizer;
    }
  }

  const AttentionParams& p_;
  const int query_tile_;
  Scorer<A> scorer_;
  Prefetcher keys_ahead_, queries_ahead_;
  const Scratch<A> scores_, v_, out_, state_;
};

}  // namespace
}  // namespace attnhead::cpu

// Fused attention, forward.
#pragma once

#include "cpu/fused/scores.h"
#include "cpu/tile/dropout.h"

namespace attnhead::cpu {
namespace {

// Turns one tile's scores into weights, and brings the running sums to the new shift.
// scores: [keys, queries]; state: [2, queries], shift and sum; out: [value dim, queries].
// With `Pairs`, the keys are an even number, and their weights are left in pairs.
template <typename A, bool Coarse, bool Pairs>
__attribute__((flatten, noinline)) void update_softmax(const Tile<A> scores, const Tile<A> state,
                                                       const Tile<A> out) {
  for (int query = 0; query < scores.columns; query += kLanes<A>) {
    const auto score = [&](int key) -> Vector<A>& { return scores.vector(key, query); };
    const Vector<A> old_max = state.vector(kShiftRow, query);
    Vector<A> new_max = max_down(scores, query, old_max);
    new_max = new_max > old_max + kShiftMargin ? new_max : old_max;
    const Vector<A> shift = softmax_shift(new_max), shrink = exp_of<A>(old_max - shift);
    if (any_lane<A>(new_max != old_max && old_max != -INFINITY)) {
#pragma GCC unroll 4
      for (int row = 0; row < out.rows; ++row) out.vector(row, query) *= shrink;
    }

    Vector<A> before{};
    const Vector<A> sum = for_each_exp<A, Coarse>(
        scores.rows, [&](int key) { return score(key) - shift; },
        [&](int key, Vector<A> weight) {
          if constexpr (Pairs) {
            if (key & 1) score(key >> 1) = Operands<A, Pairs>::pair(before, weight);
            before = weight;
          } else {
            score(key) = weight;
          }
        });
    state.vector(kShiftRow, query) = new_max;
    state.vector(kSumRow, query) = multiply_add(state.vector(kSumRow, query), shrink, sum);
  }
}

// A task is one tile of one head's queries. Its size changes no result.
template <typename A, bool Paired>
class ForwardWorker {
  using Form = Operands<A, Paired>;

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
    return TileGrid(p, TileGrid::kQueries, query_tile).count();
  }

  ForwardWorker(const AttentionParams& params, int query_tile)
      : p_(params),
        grid_(params, TileGrid::kQueries, query_tile),
        scorer_(params, query_tile),
        v_(params, params.v, query_tile),
        scores_(kKeyTile, kPanel<A>),
        out_(p_.v.columns, query_tile),
        state_(2, query_tile) {}

  // out = softmax(logits) V, for one tile of keys and one panel of queries at a time.
  void run(int64_t task) {
    const Place place = place_of(task), next = place_of(task + 1);
    const Range queries = place.rows;
    if (queries.empty()) return;
    const Head<A> head(p_, place.sequence, place.head), next_head(p_, next.sequence, next.head);
    const Tile<A> out = out_.tile(p_.v.columns, queries.size());
    const Tile<A> state = state_.tile(2, queries.size());
    start(state, out);
    scorer_.load_queries(head, queries);
    queries_ahead_.expect({place.per_query(p_.out), next_head.q.slice_rows(next.rows)});

    for (Range keys = live_keys(head, queries, 0), later; !keys.empty(); keys = later) {
      later = live_keys(head, queries, keys.end);
      prefetch_keys(head, later, next_head, next.rows);
      scorer_.load_keys(keys);
      const Tile<A> v = v_.load(head.v, keys);
      for_each_panel<A>(head, keys, queries, [&](Range seen, Range panel) {
        const Range rows = seen.within(keys), lanes = panel.within(queries);
        const Tile<A> logits = scores_.tile(seen.size(), panel.size());
        const Tile<A> own_state = state.slice_columns(lanes), own_out = out.slice_columns(lanes);

        scorer_.compute(seen, panel, logits, keys_ahead_);
        const Tile<A> weights = to_weights(logits, own_state, own_out, head, seen, panel);
        multiply_onto<Paired>(transposed(v.slice_rows(Form::depth(rows))), weights, own_out,
                              queries_ahead_);
      });
    }
    finish(state, out, head.sink);
    store(place, state, out);
  }

 private:
  // Last tile first: under a causal limit it is the longest.
  Place place_of(int64_t task) const { return grid_[std::max<int64_t>(last_task_ - task, 0)]; }

  // This head's `later` keys, or if there are none, the first that the next task will read.
  void prefetch_keys(const Head<A>& head, Range later, const Head<A>& next_head,
                     Range next_queries) {
    const Head<A>& owner = later.empty() ? next_head : head;
    const Range keys = later.empty() ? live_keys(next_head, next_queries, 0) : later;
    keys_ahead_.expect({scorer_.memory_of(owner, keys), v_.memory(owner.v, keys)});
  }

  static void start(const Tile<A> state, const Tile<A> out) {
    out.fill(0);
    state.single_row(kShiftRow).fill(-INFINITY);
    state.single_row(kSumRow).fill(0);
  }

  // One step of online softmax, and dropout. The logits' memory is returned as an operand of P V.
  ATTNHEAD_INLINE Tile<A> to_weights(Tile<A> logits, Tile<A> state, Tile<A> out,
                                     const Head<A>& head, Range keys, Range queries) const {
    const Range depth = Form::depth(keys);
    // Softmax can write bfloat16 pairs itself, unless dropout comes between or a key is left over.
    if (Paired && !p_.seeds.present() && 2 * depth.size() == keys.size()) {
      update_softmax<A, Paired, Paired>(logits, state, out);
    } else {
      update_softmax<A, Paired, false>(logits, state, out);
      if (p_.seeds.present()) drop_weights(logits, head.dropout, keys, queries);
      Form::by_rows(logits, logits, keys.begin);
    }
    return logits.slice_rows({0, depth.size()});
  }

  void store(const Place& place, Tile<A> state, Tile<A> out) const {
    unpack(out, place.per_query(p_.out).transposed());
    if (p_.row_state.present()) {
      const Matrix saved = place.per_query(p_.row_state).transposed();
      unpack(state, saved);
      unpack(out.slice_rows({0, saved.rows - 2}), saved.slice_rows({2, saved.rows}));
    }
    if (p_.lse.present()) write_lse(state, place.per_query(p_.lse));
  }

  static void finish(const Tile<A> state, const Tile<A> out, A sink) {
    for (int query = 0; query < out.columns; query += kLanes<A>) {
      Vector<A>&shift = state.vector(kShiftRow, query), &sum = state.vector(kSumRow, query);
      const auto row = finish_row(shift, sum, broadcast(sink), Exp<A>{});
      shift = row.shift, sum = row.sum;
      const Vector<A> normalizer = row.normalizer;
#pragma GCC unroll 4
      for (int dim = 0; dim < out.rows; ++dim) out.vector(dim, query) *= normalizer;
    }
  }

  static void write_lse(const Tile<A> state, const Matrix& lse) {
    for (int query = 0; query < lse.rows; ++query) {
      lse.at<A>(query, 0) = state.row(kShiftRow)[query] + std::log(state.row(kSumRow)[query]);
    }
  }

  const AttentionParams& p_;
  const FlushToZero flush_{};
  const TileGrid grid_;
  const int64_t last_task_ = grid_.count() - 1;
  Scorer<A, Paired> scorer_;
  Prefetcher keys_ahead_, queries_ahead_;
  KeyOperands<A, Paired, Depth::kKeys> v_;
  const Scratch<A> scores_, out_, state_;
};

}  // namespace
}  // namespace attnhead::cpu

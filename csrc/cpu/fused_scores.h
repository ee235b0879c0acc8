// Scores for the fused kernels. Forward and backward share this, so both get the same bits.
//
// Queries lie on the vector lanes, and a tile of scores is [keys, queries]. A row's maximum and
// sum then need no work across lanes.
#pragma once

#include "cpu/exp.h"
#include "cpu/multiply.h"
#include "cpu/pack.h"

namespace attnhead::cpu {
namespace {

constexpr int kKeyTile = 16 * kBlockRows;

template <typename A>
class Scorer {
 public:
  Scorer(const AttentionParams& params, int most_queries)
      : p_(params),
        q_scratch_(p_.q.columns, most_queries),
        k_scratch_(std::min(kKeyTile, p_.k.rows), p_.k.columns),
        mask_scratch_(p_.mask.present() ? kKeyTile : 0, kPanel<A>) {}

  void load_queries(int64_t batch, int head, Range queries) {
    queries_ = queries;
    all_keys_ = p_.k.shared_matrix(batch, head, p_.q.heads);
    mask_ = p_.mask.matrix(batch, head).transposed();
    q_ = pack<A>(p_.q.matrix(batch, head).slice_rows(queries).transposed(), q_scratch_, p_.scale);
  }

  // Returns the keys as [keys, dim].
  Tile<A> load_keys(Range keys) {
    keys_ = keys;
    return k_ = left_tile(all_keys_.slice_rows(keys), k_scratch_);
  }

  // Scaled and masked scores of some of the loaded keys, for one panel of the loaded queries.
  void compute(Range keys, Range panel, Tile<A> scores, Prefetcher& ahead) const {
    multiply(as_is(k_.slice_rows(keys.within(keys_))), q_.slice_columns(panel.within(queries_)),
             scores, ahead);
    mask_scores(scores, mask_.block(keys, panel), mask_scratch_);
    if (!p_.visible.on_edge(panel, keys)) return;
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!p_.visible.on_edge(panel, {key, key + 1})) continue;
      hide_outside(p_.visible.queries_seeing({key, key + 1}).within(panel), scores,
                   key - keys.begin);
    }
  }

 private:
  const AttentionParams& p_;
  const Scratch<A> q_scratch_, k_scratch_, mask_scratch_;
  Matrix all_keys_, mask_;  // mask_ is [keys, queries]
  Range queries_{}, keys_{};
  Tile<A> q_{}, k_{};  // q_ is [dim, queries], and scaled
};

// Covers the visible part of a tile with calls to action(some keys, at most a panel of queries).
// Where panels are wide, the keys on the causal edge that only a panel's later half sees go apart.
template <typename A, typename Action>
ATTNHEAD_INLINE void for_each_panel(const Visible& visible, Range keys, Range queries,
                                    Action action) {
  for (const Range panel : Tiles{queries, kPanel<A>}) {
    const Range seen = visible.keys_seen_by(panel).clipped(keys);
    const int middle = std::min(panel.begin + 2 * kLanes<A>, panel.end);
    const Range by_all = visible.keys_seen_by({panel.begin, middle}).clipped(seen);
    if (!by_all.empty()) action(by_all, panel);
    if (by_all.end < seen.end) action(Range{by_all.end, seen.end}, Range{middle, panel.end});
  }
}

// The rows of a packed AttentionParams::row_state.
constexpr int kShiftRow = 0, kSumRow = 1;

}  // namespace
}  // namespace attnhead::cpu

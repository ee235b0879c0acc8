// Fused attention, backward. With P the pattern and delta = rowsum(dO * O):
//   dS = P * (dO V^T - delta),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
#pragma once

#include "cpu/backward_schedule.h"
#include "cpu/fused_scores.h"

namespace attnhead::cpu {
namespace {

template <typename A>
class BackwardWorker {
 public:
  static constexpr int kQueryTile = 128;

  static int shares(const AttentionBackwardParams& p, int threads) {
    const int64_t query_tiles = int64_t{p.q.heads / p.k.heads} * ceil_div(p.q.rows, kQueryTile);
    const int64_t key_tiles = ceil_div(p.k.rows, kKeyTile);
    return backward_shares(p.k.batches * p.k.heads, threads, std::min(query_tiles, key_tiles));
  }

  static int64_t tasks(const AttentionBackwardParams& p, BackwardRound round) {
    return p.k.batches * p.k.heads * round.shares;
  }

  BackwardWorker(const AttentionBackwardParams& params, BackwardRound round)
      : p_(params),
        round_(round),
        most_queries_(std::min(kQueryTile, p_.q.rows)),
        most_keys_(std::min(kKeyTile, p_.k.rows)),
        scorer_(params, most_queries_) {}

  void run(int64_t task) {
    const int hand = take_digit(task, round_.shares);
    const int kv_head = take_digit(task, p_.k.heads);
    const int group = p_.q.heads / p_.k.heads;
    unwritten_ = {0, round_.index == 0 ? p_.k.rows : 0};
    int64_t tile = 0;
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (const Range queries : Tiles{{0, p_.q.rows}, kQueryTile}) {
        if (round_.hand_of(tile++) != hand) continue;
        run_query_tile(task, head, kv_head, queries, round_.key_hand(hand));
      }
    }
    zero_keys_before(p_.k.rows, task, kv_head, round_.key_hand(hand));
  }

 private:
  static constexpr int kEdgeBand = 2 * kBlockRows;  // keys

  // What backward keeps of one tile of queries. A name ending in _t has the queries on the lanes.
  struct QueryTile {
    Range queries;
    Tile<A> grad_out_t, state, delta;
  };

  void run_query_tile(int64_t batch, int head, int kv_head, Range queries, int key_hand) {
    const auto mine = [&](const Tensor& x) { return x.matrix(batch, head).slice_rows(queries); };
    scorer_.load_queries(batch, head, queries);
    const Tile<A> q = pack<A>(mine(p_.q), q_, p_.scale);
    const Tile<A> grad_out = pack(mine(p_.grad_out), grad_out_);
    const Tile<A> grad_out_t = pack(mine(p_.grad_out).transposed(), grad_out_t_);
    const QueryTile tile{queries, grad_out_t, pack(mine(p_.row_state).transposed(), state_),
                         row_dots(pack(mine(p_.out).transposed(), grad_q_t_), grad_out_t)};
    const Matrix values = p_.v.matrix(batch, kv_head);
    if constexpr (std::is_same_v<A, double>) refine_delta(tile, values);
    const Tile<A> grad_q_t = grad_q_t_.tile(p_.q.columns, queries.size());
    grad_q_t.fill(0);
    const Range later = queries.following(kQueryTile, p_.q.rows);
    const auto next = [&](const Tensor& x) { return x.matrix(batch, head).slice_rows(later); };
    queries_ahead_.expect({mine(p_.grad_q), next(p_.q), next(p_.grad_out), next(p_.out)});

    for (const Range keys : Tiles{p_.visible.keys_seen_by(queries), kKeyTile}) {
      if (round_.hand_of(keys.begin / kKeyTile) != key_hand) continue;
      const Range next_keys = keys.following(kKeyTile, p_.k.rows);
      const auto theirs = [&](const Tensor& x, Range some) {
        return x.matrix(batch, kv_head).slice_rows(some);
      };
      keys_ahead_.expect({theirs(p_.grad_v, keys), theirs(p_.grad_k, keys), theirs(p_.k, next_keys),
                          theirs(p_.v, next_keys)});
      score_gradients(tile, values, keys, [&](Tile<A> k, Tile<A> ds, Range lanes) {
        multiply_onto(transposed(k), ds, grad_q_t.slice_columns(lanes), keys_ahead_);
      });
      zero_keys_before(keys.end, batch, kv_head, key_hand);
      add_over_queries(pattern_, grad_out, queries, keys, p_.grad_v.matrix(batch, kv_head));
      add_over_queries(grad_scores_, q, queries, keys, p_.grad_k.matrix(batch, kv_head));
    }
    unpack<A>(grad_q_t, mine(p_.grad_q).transposed(), p_.scale, round_.index > 0);
  }

  // The first round zeroes each tile of dK and dV just before its first use, when it is in the
  // cache.
  void zero_keys_before(int end, int64_t batch, int kv_head, int key_hand) {
    for (; !unwritten_.empty() && unwritten_.begin < end; unwritten_.begin += kKeyTile) {
      if (round_.hand_of(unwritten_.begin / kKeyTile) != key_hand) continue;
      const Range keys = *Tiles{unwritten_, kKeyTile};
      for (const Tensor* grad : {&p_.grad_k, &p_.grad_v}) {
        const Tile<A> zeros{sums_.tile(1, grad->columns).data, 0, keys.size(), grad->columns};
        zeros.slice_rows({0, 1}).fill(0);
        unpack(zeros, grad->matrix(batch, kv_head).slice_rows(keys));
      }
    }
  }

  // Leaves P and dS for these keys in pattern_ and grad_scores_. While each panel's dS is still in
  // the cache, calls use(the keys that it sees, its dS, its lanes).
  template <typename Use>
  void score_gradients(const QueryTile& tile, const Matrix& values, Range keys, Use use) {
    const Tile<A> k = scorer_.load_keys(keys), v = left_tile(values.slice_rows(keys), v_);
    const Tile<A> pattern = pattern_.tile(keys.size(), tile.queries.size());
    const Tile<A> grad_scores = grad_scores_.tile(keys.size(), tile.queries.size());
    if (p_.visible.on_edge(tile.queries, keys)) {
      for (const Tile<A> weights : {pattern, grad_scores}) {
        zero_beside_edge(weights, keys, tile.queries);
      }
    }
    for_each_panel<A>(p_.visible, keys, tile.queries, [&](Range seen, Range panel) {
      const Range lanes = panel.within(tile.queries), rows = seen.within(keys);
      const Tile<A> p = pattern.slice_rows(rows).slice_columns(lanes);
      const Tile<A> ds = grad_scores.slice_rows(rows).slice_columns(lanes);
      scorer_.compute(seen, panel, p, keys_ahead_);
      multiply(as_is(v.slice_rows(rows)), tile.grad_out_t.slice_columns(lanes), ds, keys_ahead_);
      softmax_gradient(p, ds, tile.state.slice_columns(lanes), tile.delta.slice_columns(lanes));
      use(k.slice_rows(rows), ds, lanes);
    });
  }

  // Each row of dS must sum to zero, so what it does sum to is the error that the rounded O left in
  // delta. Where queries repeat, those errors add up in dK. float64 is used for its accuracy, so it
  // pays for a pass that removes them.
  void refine_delta(const QueryTile& tile, const Matrix& values) {
    const Tile<A> errors = grad_q_t_.tile(1, tile.queries.size());
    errors.fill(0);
    for (const Range keys : Tiles{p_.visible.keys_seen_by(tile.queries), kKeyTile}) {
      score_gradients(tile, values, keys, [&](Tile<A>, Tile<A> ds, Range lanes) {
        ds.for_each(
            [&](Vector<A>& x, int, int lane) { errors.vector(0, lanes.begin + lane) += x; });
      });
    }
    tile.delta.for_each([&](Vector<A>& delta, int, int lane) { delta += errors.vector(0, lane); });
  }

  // Sums in the order that `multiply` does. When one key has all the weight, delta then equals
  // that key's dO V^T bit for bit, and dS is exactly zero however large the scores are.
  Tile<A> row_dots(Tile<A> a_t, Tile<A> b_t) const {
    const Tile<A> dots = delta_.tile(1, a_t.columns);
    dots.fill(0);
    a_t.for_each([=](Vector<A>& a, int row, int query) {
      dots.vector(0, query) = multiply_add(a, b_t.vector(row, query), dots.vector(0, query));
    });
    return dots;
  }

  // A band of `add_over_queries` also reads the hidden pairs that lie next to the edge.
  void zero_beside_edge(Tile<A> weights, Range keys, Range queries) const {
    for (const Range some : Tiles{queries, kLanes<A>}) {
      const int edge = p_.visible.keys_seen_by(some).end;
      const Range hidden = Range{edge, edge + kEdgeBand}.clipped(keys);
      weights.slice_rows(hidden.within(keys)).slice_columns(some.within(queries)).fill(0);
    }
  }

  // In place: scores become P, and dO V^T becomes dS.
  __attribute__((flatten, noinline)) static void softmax_gradient(const Tile<A> scores,
                                                                  const Tile<A> grad,
                                                                  const Tile<A> state,
                                                                  const Tile<A> deltas) {
    for (int query = 0; query < scores.columns; query += kLanes<A>) {
      const Vector<A> shift = state.vector(kShiftRow, query), delta = deltas.vector(0, query);
      const Vector<A> normalizer = softmax_normalizer(state.vector(kSumRow, query));
      for_each_exp<A>(
          scores.rows, [&](int key) { return scores.vector(key, query) - shift; },
          [&](int key, Vector<A> weight) {
            scores.vector(key, query) = weight *= normalizer;
            grad.vector(key, query) = weight * (grad.vector(key, query) - delta);
          });
    }
  }

  // grad[keys] += weights [keys, queries] @ rows [queries, dim]. On the causal edge it goes in
  // bands of keys, each with only the queries that see it.
  void add_over_queries(const Scratch<A>& weight_scratch, Tile<A> rows, Range queries, Range keys,
                        const Matrix& grad) {
    const Tile<A> weights = weight_scratch.tile(keys.size(), queries.size());
    const Matrix target = grad.slice_rows(keys);
    const auto direct = in_place<A, Vector<A>>(target);
    const Tile<A> sums = direct.value_or(sums_.tile(keys.size(), rows.columns));
    const int band_size = p_.visible.on_edge(queries, keys) ? kEdgeBand : kKeyTile;
    for (const Range band : Tiles{keys, band_size}) {
      const Range seeing = p_.visible.queries_seeing(band).clipped(queries).within(queries);
      multiply(as_is(weights.slice_rows(band.within(keys)).slice_columns(seeing)),
               rows.slice_rows(seeing), sums.slice_rows(band.within(keys)), queries_ahead_,
               direct.has_value());
    }
    if (!direct) unpack<A>(sums, target, 1, true);
  }

  const AttentionBackwardParams& p_;
  const BackwardRound round_;
  const int most_queries_, most_keys_, most_dims_ = std::max(p_.q.columns, p_.v.columns);
  Range unwritten_{};  // the keys whose dK and dV hold nothing yet
  Scorer<A> scorer_;
  Prefetcher keys_ahead_, queries_ahead_;
  const Scratch<A> q_{most_queries_, p_.q.columns}, grad_out_{most_queries_, p_.v.columns};
  const Scratch<A> grad_out_t_{p_.v.columns, most_queries_};
  const Scratch<A> grad_q_t_{std::max(most_dims_, 1), most_queries_};  // lent first, for delta
  const Scratch<A> state_{2, most_queries_}, delta_{1, most_queries_};
  const Scratch<A> v_{most_keys_, p_.v.columns}, sums_{most_keys_, most_dims_};
  const Scratch<A> pattern_{most_keys_, most_queries_}, grad_scores_{most_keys_, most_queries_};
};

}  // namespace
}  // namespace attnhead::cpu

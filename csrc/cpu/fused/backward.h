// Fused attention, backward: dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
#pragma once

#include "cpu/fused/score_gradients.h"

namespace attnhead::cpu {
namespace {

template <typename A, bool Paired>
class BackwardWorker {
  using Form = Operands<A, Paired>;

 public:
  static int64_t tasks(const AttentionBackwardParams& p, BackwardRound round) {
    return round.owners(p) * round.splits;
  }

  BackwardWorker(const AttentionBackwardParams& params, BackwardRound round)
      : p_(params), round_(round) {}

  void run(int64_t task) {
    const int split = take_digit(task, round_.splits);
    const int first_kv_head = take_digit(task, p_.k.heads / round_.kv_heads_each);
    key_split_ = round_.key_split(split);
    for (int64_t batch = task; batch < task + round_.batches_each; ++batch) {
      for (int i = 0; i < round_.kv_heads_each; ++i) {
        run_kv_head(Sequence(p_, batch), first_kv_head + i, split);
      }
    }
  }

 private:
  static constexpr int kEdgeBand = 2 * kBlockRows;  // keys

  void run_kv_head(const Sequence& sequence, int kv_head, int split) {
    grad_k_ = sequence.per_key(p_.grad_k, kv_head), grad_v_ = sequence.per_key(p_.grad_v, kv_head);
    unwritten_ = {0, round_.index == 0 ? sequence.keys() : 0};
    // Tiles are dealt to the splits longest first, which under a causal limit is from the end.
    const int64_t tiles =
        int64_t{group_size(p_)} * ceil_div(sequence.queries(), kBackwardQueryTile);
    int64_t tile = 0;
    for (int index = kv_head * group_size(p_); index < (kv_head + 1) * group_size(p_); ++index) {
      const Head<A> head(p_, sequence, index);
      for (const Range queries : Tiles{{0, sequence.queries()}, kBackwardQueryTile}) {
        const int64_t turn = p_.causal ? tiles - 1 - tile : tile;
        ++tile;
        if (round_.split_of(turn) == split) run_query_tile(head, {sequence, index, queries});
      }
    }
    zero_keys_before(sequence.keys());
  }

  void run_query_tile(const Head<A>& head, const Place& place) {
    end_if_stopped();
    const Range queries = place.rows;
    scores_.load_queries(head, place, grad_q_t_, keys_ahead_);
    const Tile<A> q = load_operand(place.per_query(p_.q), q_, p_.scale);
    const Tile<A> grad_out = load_operand(place.per_query(p_.grad_out), grad_out_, 1);
    const Tile<A> grad_q_t = grad_q_t_.tile(p_.q.columns, queries.size());
    grad_q_t.fill(0);
    prefetch_after(place);

    const Matrix grad_mask = p_.grad_mask.matrix(place.sequence.batch, place.head);
    const auto add_to_grad_mask = [&](Range seen, Range panel, Tile<A> grad_logits) {
      if (grad_mask.present()) add_to(grad_mask.block(panel, seen), grad_logits);
    };
    const auto add_to_grad_q = [&](Tile<A> k, Range panel, Tile<A> ds) {  // dQ += dS K
      multiply_onto<Paired>(transposed(k), ds, grad_q_t.slice_columns(panel.within(queries)),
                            keys_ahead_);
    };

    for (Range keys = own_keys(head, queries, 0), next; !keys.empty(); keys = next) {
      next = own_keys(head, queries, keys.end);
      prefetch_keys(keys, next);
      const Range live = scores_.compute(keys, keys_ahead_, add_to_grad_mask, add_to_grad_q);
      const Range lanes = live.within(queries), depth = Form::depth(lanes);
      const Tile<A> pattern = scores_.pattern(keys).slice_columns(lanes);
      const Tile<A> ds = scores_.grad_scores(keys).slice_columns(lanes);

      zero_keys_before(keys.end);
      // dV += P^T dO, and dK += dS^T Q
      add_over_queries(head.visible, keys, live, pattern, grad_out.slice_rows(depth), 1, grad_v_);
      add_over_queries(head.visible, keys, live, ds, q.slice_rows(depth), p_.scale, grad_k_);
    }
    unpack<A>(grad_q_t, place.per_query(p_.grad_q).transposed(), p_.scale, round_.index > 0);
  }

  // [queries, dim], for a product that sums over the queries.
  static Tile<A> load_operand(const Matrix& rows, const Scratch<A>& room, A scale) {
    const Tile<A> tile = pack(rows, room, Form::scale_before(scale));
    return Form::by_rows(tile, tile);
  }

  // Where this tile's dQ goes, and what the next tile of queries reads, in this head or the next.
  void prefetch_after(const Place& place) {
    const int queries = place.sequence.queries();
    Place next{place.sequence, place.head, place.rows.following(kBackwardQueryTile, queries)};
    if (next.rows.empty() && place.head + 1 < p_.q.heads) {
      ++next.head, next.rows = tile_at(0, kBackwardQueryTile, queries);
    }
    queries_ahead_.expect({place.per_query(p_.grad_q), next.per_query(p_.q),
                           next.per_query(p_.grad_out), next.per_query(p_.out)});
  }

  // Where these keys' gradients go, and the next keys themselves.
  void prefetch_keys(Range keys, Range next) {
    keys_ahead_.expect({grad_v_.slice_rows(keys), grad_k_.slice_rows(keys),
                        scores_.memory_of_k(next), scores_.memory_of_v(next)});
  }

  bool owns(Range keys) const { return round_.split_of(keys.begin / kKeyTile) == key_split_; }

  // The next live tile of this task's split.
  Range own_keys(const Head<A>& head, Range queries, int key) const {
    Range keys = live_keys(head, queries, key);
    while (!keys.empty() && !owns(keys)) keys = live_keys(head, queries, keys.end);
    return keys;
  }

  // The first round zeroes each tile of dK and dV just before its first use, when it is in the
  // cache.
  void zero_keys_before(int end) {
    for (; !unwritten_.empty() && unwritten_.begin < end; unwritten_.begin += kKeyTile) {
      const Range keys = *Tiles{unwritten_, kKeyTile};
      if (!owns(keys)) continue;
      for (const Matrix& grad : {grad_k_, grad_v_}) {
        const Tile<A> zeros{sums_.tile(1, grad.columns).data, 0, keys.size(), grad.columns};
        zeros.single_row(0).fill(0);
        unpack(zeros, grad.slice_rows(keys));
      }
    }
  }

  // grad_mask [queries, keys] += grad [keys, queries], summed where the queries share one row.
  static void add_to(const Matrix& grad_mask, Tile<A> grad) {
    if (grad_mask.row_stride != 0) return unpack<A>(grad, grad_mask.transposed(), 1, true);
    for (int key = 0; key < grad.rows; ++key) {
      Vector<A> sum{};
      grad.single_row(key).for_each([&](Vector<A>& x, int, int lane) {
        sum += lane_indices<A>() < grad.columns - lane ? x : Vector<A>{};
      });
      grad_mask.at<A>(0, key) += sum_of_lanes<A>(sum);
    }
  }

  // grad[keys] += weights [keys, queries] @ rows [queries, dim]. On an edge it goes in bands of
  // keys, each with only the queries that see it.
  void add_over_queries(const Visible& visible, Range keys, Range queries, Tile<A> weights,
                        Tile<A> rows, A scale, const Matrix& grad) {
    weights = Form::by_columns(weights);
    const Matrix target = grad.slice_rows(keys);
    const auto direct = in_place<A, Vector<A>>(target);
    const Tile<A> sums = direct.value_or(sums_.tile(keys.size(), rows.columns));
    const int band_size = visible.on_edge(queries, keys) ? kEdgeBand : kKeyTile;
    for (const Range band : Tiles{keys, band_size}) {
      const Range seeing =
          Form::depth(visible.queries_seeing(band).clipped(queries).within(queries));
      multiply<Paired>(as_is(weights.slice_rows(band.within(keys)).slice_columns(seeing)),
                       rows.slice_rows(seeing), sums.slice_rows(band.within(keys)), queries_ahead_,
                       {direct.has_value(), scale});
    }
    if (!direct) unpack<A>(sums, target, 1, true);
  }

  const AttentionBackwardParams& p_;
  const BackwardRound round_;
  const FlushToZero flush_{};
  const int most_queries_ = std::min(kBackwardQueryTile, p_.q.rows);
  const int most_keys_ = std::min(kKeyTile, p_.k.rows);
  const int most_dims_ = std::max({p_.q.columns, p_.v.columns, 1});
  int key_split_ = 0;
  Matrix grad_k_, grad_v_;  // of the current KV head
  Range unwritten_{};       // the keys whose dK and dV hold nothing yet
  ScoreGradients<A, Paired> scores_{p_, most_queries_, most_keys_};
  Prefetcher keys_ahead_, queries_ahead_;
  const Scratch<A> q_{most_queries_, p_.q.columns}, grad_out_{most_queries_, p_.v.columns};
  const Scratch<A> grad_q_t_{most_dims_, most_queries_};  // lent first, for delta
  const Scratch<A> sums_{most_keys_, most_dims_};
};

}  // namespace
}  // namespace attnhead::cpu

// Statistics of the pattern. For those of keys, a panel of queries keeps its weights until its sums
// are known, so no score is computed twice.
#pragma once

#include "common/statistics.h"
#include "cpu/fused/scores.h"

namespace attnhead::cpu {
namespace {

// RowSums for a register of queries.
template <typename A>
struct LaneSums {
  Vector<A> max, sum, weighted;
  Integers<A> argmax;
};

// Adds one register of queries' logits, and turns them into e^(logit - new maximum).
template <typename A>
__attribute__((flatten, noinline)) void add_logits(LaneSums<A>& sums, const Tile<A> logits,
                                                   int first_key, bool finds_argmax) {
  const Vector<A> max = max_down(logits, 0, sums.max), shift = softmax_shift(max);
  if (finds_argmax && any_lane<A>(max > sums.max)) {
    Integers<A> key = Integers<A>{} + (first_key + logits.rows), first = key;
#pragma GCC unroll 4
    for (int row = logits.rows - 1; row >= 0; --row) {
      key -= 1;
      first = logits.vector(row, 0) == max ? key : first;
    }
    sums.argmax = max > sums.max ? first : sums.argmax;
  }
  shift_sums(sums.sum, sums.weighted, sums.max - shift, exp_of<A>(sums.max - shift));
  sums.max = max;

  const auto difference = [&](int row) {
    return maximum(broadcast<A>(kLowestDifference), logits.vector(row, 0) - shift);
  };
  Vector<A> weighted{};
  sums.sum += for_each_exp<A>(logits.rows, difference, [&](int row, Vector<A> weight) {
    weighted = multiply_add(weight, difference(row), weighted);
    logits.vector(row, 0) = weight;
  });
  sums.weighted += weighted;
}

// mass[key] += the sum over queries of weights[key, query] * factors[query]. `weights` has rows up
// to a whole register's worth, and `mass` room for them.
template <typename A>
__attribute__((flatten, noinline)) void add_mass(const Tile<A> weights, const Vector<A>* factors,
                                                 A* mass) {
  for (int key = 0; key < weights.rows; key += kLanes<A>) {
    Vector<A> sums[kLanes<A>] = {}, total;
    for (int query = 0; query < weights.columns; query += kLanes<A>) {
      const Vector<A> factor = factors[query / kLanes<A>];
      unrolled<kLanes<A>>([&](int i) {
        sums[i] =
            factor == 0 ? sums[i] : multiply_add(weights.vector(key + i, query), factor, sums[i]);
      });
    }
    std::memcpy(&total, mass + key, sizeof total);
    total = lane_indices<A>() < weights.rows - key ? total + sum_each<A>(sums) : total;
    std::memcpy(mass + key, &total, sizeof total);
  }
}

// The same for the largest. Weights are not negative, so their bits compare as they do, and NaN's
// are above them all.
template <typename A>
__attribute__((flatten, noinline)) void raise_maxima(const Tile<A> weights,
                                                     const Vector<A>* factors, A* maxima) {
  using Bits = Simd<std::make_unsigned_t<Integer<A>>, kLanes<A>>;
  const auto larger_of = [](Vector<A> a, Vector<A> b) {
    return (Vector<A>)maximum((Bits)a, (Bits)b);
  };
  for (int key = 0; key < weights.rows; key += kLanes<A>) {
    Vector<A> largest[kLanes<A>] = {}, total;
    for (int query = 0; query < weights.columns; query += kLanes<A>) {
      const Vector<A> factor = factors[query / kLanes<A>];
      unrolled<kLanes<A>>([&](int i) {
        largest[i] = larger_of(largest[i], weighed(weights.vector(key + i, query), factor));
      });
    }
    std::memcpy(&total, maxima + key, sizeof total);
    const Vector<A> raised = larger_of(total, reduce_each<A>(largest, larger_of));
    total = lane_indices<A>() < weights.rows - key ? raised : total;
    std::memcpy(maxima + key, &total, sizeof total);
  }
}

// A task is one split of one head's panels of queries.
template <typename A, bool Paired>
class StatisticsWorker {
 public:
  static int64_t tasks(const StatisticsParams& p) { return p.q.batches * p.q.heads * p.splits; }

  explicit StatisticsWorker(const StatisticsParams& params) : p_(params) {}

  void run(int64_t task) {
    const int split = take_digit(task, p_.splits), head_index = take_digit(task, p_.q.heads);
    const Sequence sequence(p_, task);
    const Head<A> head(p_, sequence, head_index);
    const Tile<A> per_key = per_key_.tile(1, keeps_weights_ ? sequence.keys() : 0);
    per_key.fill(0);
    for (int panel = split; panel < ceil_div(sequence.queries(), kPanel<A>); panel += p_.splits) {
      end_if_stopped();
      run_panel(sequence, head_index, head, tile_at(panel, kPanel<A>, sequence.queries()));
    }
    if (!keeps_weights_) return;
    unpack(per_key,
           p_.per_key.matrix(task, head_index).block({split, split + 1}, sequence.key_rows));
  }

 private:
  // Some of the kept weights, and the maximum that they are relative to.
  struct Piece {
    Vector<A> max[kBlockVectors];
    Range keys, lanes;
  };

  void run_panel(const Sequence& sequence, int head_index, const Head<A>& head, Range queries) {
    const auto results = [&](int lane) {
      return QueryStatistics(p_, sequence, head_index, queries.begin + lane);
    };
    LaneSums<A> sums[kBlockVectors];
    for (LaneSums<A>& own : sums)
      own = {broadcast<A>(-INFINITY), Vector<A>{}, Vector<A>{}, Integers<A>{} - 1};
    int targets[kPanel<A>], pieces = 0;
    A target_logits[kPanel<A>];
    for (int lane = 0; lane < queries.size(); ++lane) {
      targets[lane] = results(lane).target(), target_logits[lane] = -INFINITY;
    }
    scorer_.load_queries(head, queries);

    for (Range keys = live_keys(head, queries, 0), later; !keys.empty(); keys = later) {
      later = live_keys(head, queries, keys.end);
      ahead_.expect({later.empty() ? head.q.slice_rows(queries.following(kPanel<A>, head.q.rows))
                                   : scorer_.memory_of(head, later)});
      scorer_.load_keys(keys);
      for_each_panel<A>(head, keys, queries, [&](Range seen, Range panel) {
        Piece& piece = pieces_[keeps_weights_ ? pieces++ : 0];
        piece.keys = seen, piece.lanes = panel.within(queries);
        const Tile<A> logits = weights_of(piece);
        scorer_.compute(seen, panel, logits, ahead_);
        for (int column = 0; column < logits.columns && p_.targets.present(); ++column) {
          const int lane = piece.lanes.begin + column, key = targets[lane];
          if (seen.contains(key)) target_logits[lane] = logits.row(key - seen.begin)[column];
        }
        for (const Range some : Tiles{{0, logits.columns}, kLanes<A>}) {
          LaneSums<A>& own = sums[(piece.lanes.begin + some.begin) / kLanes<A>];
          add_logits(own, logits.slice_columns(some), seen.begin, p_.argmax.present());
          piece.max[some.begin / kLanes<A>] = own.max;
        }
      });
    }

    Vector<A> factors[kBlockVectors] = {};
    for (int lane = 0; lane < queries.size(); ++lane) {
      const LaneSums<A>& own = sums[lane / kLanes<A>];
      const int i = lane % kLanes<A>;
      const RowSums<A> row{own.max[i], own.sum[i], own.weighted[i], target_logits[lane],
                           int(own.argmax[i])};
      factors[lane / kLanes<A>][i] = results(lane).finish(row, head.sink);
    }
    for (const Piece* piece = pieces_.get(); piece < pieces_.get() + pieces; ++piece) {
      Vector<A> own[kBlockVectors];
      for (int i = 0; i < ceil_div(piece->lanes.size(), kLanes<A>); ++i) {
        const int at = piece->lanes.begin / kLanes<A> + i;
        own[i] = weighed(exp_of<A>(piece->max[i] - softmax_shift(sums[at].max)), factors[at]);
      }
      const auto reduce = p_.takes_max ? raise_maxima<A> : add_mass<A>;
      reduce(weights_of(*piece), own, per_key_.tile(1, 0).data + piece->keys.begin);
    }
  }

  Tile<A> weights_of(const Piece& piece) const {
    const Range rows = keeps_weights_ ? piece.keys : piece.keys.within(piece.keys);
    return weights_.tile(0, piece.lanes.size()).slice_rows(rows);
  }

  const StatisticsParams& p_;
  const FlushToZero flush_{};
  const bool keeps_weights_ = p_.per_key.present();
  const int kept_keys_ = keeps_weights_ ? p_.k.rows : kKeyTile;
  Scorer<A, Paired> scorer_{p_, kPanel<A>};
  Prefetcher ahead_;
  const Scratch<A> weights_{kept_keys_ + kLanes<A>, std::min(kPanel<A>, p_.q.rows)};
  const Scratch<A> per_key_{1, kept_keys_ + kLanes<A>};
  // Each tile of keys is a piece, and for_each_panel cuts a panel's keys in three more places.
  const std::unique_ptr<Piece[]> pieces_{new Piece[kept_keys_ / kKeyTile + 4]};
};

}  // namespace
}  // namespace attnhead::cpu

// One step of backward on Hopper: what one tile of queries adds to dQ, dK and dV.
#pragma once

#include "cuda/fused/score_gradients.cuh"
#include "cuda/sm90/add_sums.cuh"
#include "cuda/sm90/products.cuh"
#include "cuda/sm90/roles.cuh"

namespace attnhead::cuda::sm90 {

// Those of a step's queries that see one key.
struct alignas(4) SeeingQueries {
  short begin, end;
};

template <typename V>
struct BackwardTiles {
  using T = typename V::Element;
  using Plan = sm90::Plan<BackwardHead>;
  static constexpr int kConsumers = 2, kThreads = (kConsumers + 1) * ptx::kGroupThreads;
  static constexpr int kQueries = kTuning<V>.backward.queries, kKeys = kTuning<V>.backward.keys;
  static constexpr int kStages = kTuning<V>.backward.stages;
  static constexpr bool kTransposed = kTuning<V>.backward.transposed;
  static constexpr bool kOverlap = kTuning<V>.backward.overlap;
  static constexpr bool kTmaAdds = kTuning<V>.backward.tma_adds;

  using PerKey = GroupTile<kKeys, V::kDim, kConsumers>;
  using PerQuery = GroupTile<kQueries, V::kDim, kConsumers>;
  static_assert(PerKey::kWarpColumns % 64 == 0 && PerQuery::kWarpColumns % 64 == 0,
                "an MN-major operand must start on a panel");
  static_assert(!kTransposed || (!V::kGeneral && kKeys == 64 * kConsumers));

  struct UsualScores {
    Panels<T, kQueries, kKeys> pattern, grad_scores;
  };
  struct TransposedScores {
    // One for each stage, so that a warpgroup can write the next while the other reads the last.
    Panels<T, kKeys, kQueries> grad_scores[kStages];
  };

  struct Shared : std::conditional_t<kTransposed, TransposedScores, UsualScores> {
    Panels<T, kKeys, V::kDim> k, v;
    Panels<T, kQueries, V::kDim> q[kStages], grad_out[kStages];
    std::conditional_t<kTmaAdds, SumsStage, char> for_grad_q[4 * kConsumers];
    WarpStage by_warp[4 * kConsumers];
    RowTerms terms[kStages][kQueries];
    Plan plans[2];
    Step steps[kStages];
    // For transposed scores on an edge. The loader works it out, as the consumers lack registers.
    SeeingQueries seeing[kStages][kTransposed ? kKeys : 1];
    Ring<2> plan_ring;
    Ring<1> key_ring;
    Ring<kStages> query_ring;

    __device__ void initialize(int warps) {
      key_ring.initialize(warps), query_ring.initialize(warps);
    }
  };
};

// When `run` returns, no product reads the stage any more.
template <typename V, typename Tiles = BackwardTiles<V>>
struct BackwardStep {
  using T = typename V::Element;
  using PerKey = typename Tiles::PerKey;

  typename Tiles::Shared& shared;
  const AttentionBackwardParams& p;
  const float& scale;  // the Scorer's
  const Products<V::kGeneral>& products;
  const typename Tiles::Plan& plan;
  const int stage;
  const Step step = shared.steps[stage];

  __device__ __forceinline__ void run(PerKey& grad_k, PerKey& grad_v) const {
    typename Tiles::PerQuery grad_q;
    if constexpr (Tiles::kTransposed) {
      start_from_registers(grad_q, grad_k, grad_v);
    } else {
      start_from_shared(grad_q, grad_k, grad_v);
    }
    finish<1>(grad_q);
    if constexpr (Tiles::kTmaAdds) {
      start_adding(grad_q, shared.for_grad_q, plan.head.backward.grad_q, step.first);
    } else {
      plan.head.backward.grad_q.template add<SumsLayout::kPanels>(grad_q, step.first);
    }
    finish(grad_k);
    pin(grad_v);
  }

  // Each of these two leaves dQ's product running, and after it dK's.

  // A warpgroup has the scores of its own 64 keys, which are all that its dK and dV need. Only dS
  // goes to shared memory, for dQ.
  __device__ __forceinline__ void start_from_registers(typename Tiles::PerQuery& grad_q,
                                                       PerKey& grad_k, PerKey& grad_v) const {
    using Scores = GroupTile<Tiles::kKeys, Tiles::kQueries, Tiles::kConsumers>;
    const auto &q = shared.q[stage], &grad_out = shared.grad_out[stage];
    const RowTerms* terms = shared.terms[stage] + Scores::lane_column();
    Scores pattern, grad;
    Weights<T, Scores> rounded_pattern, rounded_grad;

    products.start(pattern, operand(shared.k), transposed(q));
    products.start(grad, operand(shared.v), transposed(grad_out));
    finish<1>(pattern);
    if (step.on_edge) hide_unseen(pattern);
    pattern.for_each([&](float& score, int, int j) {
      const RowTerms& query = terms[Scores::column_step(j)];
      score = V::Score::exp(__fmul_rn(score, scale) - query.shift) * query.normalizer;
    });
    const auto start_grad_v = [&] {
      rounded_pattern.round_from(pattern);
      products.start_onto(grad_v, rounded_pattern, operand(grad_out));
    };
    if constexpr (Tiles::kOverlap) start_grad_v();

    finish<Tiles::kOverlap>(grad);
    grad.for_each([&](float& value, int i, int j) {
      value = logit_gradient(pattern.values[i][j], value, terms[Scores::column_step(j)].delta);
    });
    rounded_grad.round_from(grad);
    if constexpr (!Tiles::kOverlap) start_grad_v();
    rounded_grad.store_into(shared.grad_scores[stage]);
    meet();

    products.start(grad_q, transposed(shared.grad_scores[stage]), operand(shared.k));
    products.start_onto(grad_k, rounded_grad, operand(q));
  }

  template <typename Scores>
  __device__ __forceinline__ void hide_unseen(Scores& scores) const {
    Range own;
    scores.for_each([&](float& score, int i, int j) {
      if (j == 0) {
        const auto corner = Scores::fresh_corner();
        const SeeingQueries seeing = shared.seeing[stage][corner.row + Scores::row_step(i)];
        own = Range{seeing.begin, seeing.end}.within({corner.column, corner.column});
      }
      score = hide_unless(own.contains(Scores::column_step(j)), score);
    });
  }

  // P and dS pass through shared memory. Each meeting also frees the other of the two: before it,
  // every warp has waited for the products that read that one.
  __device__ __forceinline__ void start_from_shared(typename Tiles::PerQuery& grad_q,
                                                    PerKey& grad_k, PerKey& grad_v) const {
    using Scores = GroupTile<Tiles::kQueries, Tiles::kKeys, Tiles::kConsumers>;
    const auto &q = shared.q[stage], &grad_out = shared.grad_out[stage];
    ScoreGradients<V, Scores> tile{p, plan.head, shared.terms[stage], step.first,
                                   plan.place().rows.begin};
    Scores pattern, grad;

    products.start(pattern, operand(q), transposed(shared.k));
    if constexpr (Tiles::kOverlap) products.start(grad, operand(grad_out), transposed(shared.v));
    finish<Tiles::kOverlap>(pattern);
    tile.to_pattern(pattern, shared.by_warp, shared.pattern, shared.grad_scores, [] { meet(); });
    if constexpr (!Tiles::kOverlap) products.start(grad, operand(grad_out), transposed(shared.v));
    meet();

    products.start_onto(grad_v, transposed(shared.pattern), operand(grad_out));
    finish<1>(grad);
    tile.to_gradient(grad, pattern, shared.grad_scores);
    finish(grad_v);
    meet();

    products.start(grad_q, operand(shared.grad_scores), operand(shared.k));
    products.start_onto(grad_k, transposed(shared.grad_scores), operand(q));
  }

  // After this, either warpgroup's products may read what both have written.
  __device__ __forceinline__ static void meet() {
    ptx::fence_for_async_use();
    ptx::wait_at_barrier(kFirstConsumerBarrier, Tiles::kConsumers * ptx::kGroupThreads);
  }
};

}  // namespace attnhead::cuda::sm90

// Fused attention on Hopper, forward. A task is a tile of queries, of which each consumer warpgroup
// owns 64. The loader brings the keys that they see.
#include "cuda/fused/finish_rows.cuh"
#include "cuda/fused/kernels.h"
#include "cuda/fused/variant.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/tile_source.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace attnhead::cuda::sm90 {
namespace {

struct ForwardLaunch : Scheduled<AttentionParams> {
  float scale;  // the Scorer's. As a parameter, it takes neither a register nor an instruction.
  TileSource q, k, v;
};

using Plan = sm90::Plan<Head<float>>;

template <typename V>
struct Forward {
  using T = typename V::Element;
  static constexpr int kConsumers = kTuning<V>.forward.consumers, kQueries = 64 * kConsumers;
  static constexpr int kKeys = kTuning<V>.forward.keys, kStages = kTuning<V>.forward.stages;
  static constexpr bool kOverlap = kTuning<V>.forward.overlap;
  static constexpr bool kTakeTurns = kTuning<V>.forward.take_turns;
  static constexpr int kThreads = (kConsumers + 1) * ptx::kGroupThreads;

  using Scores = GroupTile<kQueries, kKeys, kConsumers>;
  using Out = GroupTile<kQueries, V::kDim, kConsumers>;
  using Softmax = OnlineSoftmax<Scores, typename V::Score>;

  struct Shared {
    Panels<T, kQueries, V::kDim> q;
    Panels<T, kKeys, V::kDim> k[kStages], v[kStages];
    WarpStage by_warp[4 * kConsumers];
    Plan plans[2];
    Step steps[kStages];  // comes with K
    Ring<2> plan_ring;
    Ring<1> q_ring;
    Ring<kStages> k_ring, v_ring;

    __device__ void initialize(int warps) {
      q_ring.initialize(warps), k_ring.initialize(warps), v_ring.initialize(warps);
    }
  };

  __device__ __forceinline__ static int next_keys(const Plan& plan, int key) {
    return plan.head.next_keys(plan.place().rows, key, kKeys, kKeys);
  }

  __device__ __forceinline__ static void make_plans(Shared& shared, const ForwardLaunch& launch) {
    plan_tasks(
        shared, launch,
        [&](Plan& plan) {
          write_by_one_lane([&] {
            new (&plan.head) Head<float>(launch.p, plan.place().sequence, plan.head_index);
          });
        },
        [](const Plan& plan) {
          return Range{next_keys(plan, 0), plan.head.visible.keys_seen_by(plan.place().rows).end};
        });
  }

  class Loader;
  class Consumer;
};

template <typename V>
class Forward<V>::Loader {
 public:
  __device__ Loader(Shared& shared, const ForwardLaunch& launch)
      : shared_(shared), launch_(launch) {}

  __device__ __forceinline__ void run() {
    load_plans<kKeys>(shared_, [&](const Plan& plan, auto after_step) {
      if (plan.has_steps()) load_tiles(plan, after_step);
    });
  }

 private:
  // K runs one tile ahead of V, as the consumers use them. The first K goes before Q, whose place
  // is free later.
  template <typename AfterStep>
  __device__ __forceinline__ void load_tiles(const Plan& plan, AfterStep after_step) {
    const Place& place = plan.place();
    const int kv_head = kv_head_of(launch_.p, place.head);
    const auto keys = [&] { return place.sequence.keys_of(kv_head); };
    const auto load_k = [&](int key) {
      const int stage = k_.acquire();
      const unsigned bytes =
          launch_.k.load_keys(shared_.k[stage], launch_.p.k, keys(), key, k_.filled());
      const int next = next_keys(plan, key + kKeys);
      const Range own{key, key + kKeys};
      const bool on_edge = !V::kGeneral && plan.head.has_edge(place.rows, own);
      const bool is_masked = !V::kGeneral && !plan.head.is_unmasked(own);
      if (is_first_lane())
        shared_.steps[stage] = {key, next == LiveTiles::kNone, on_edge, is_masked};
      k_.publish(bytes);
      after_step(key, next);
      return next;
    };

    int key = plan.walk.begin, next = load_k(key);
    q_.acquire();
    q_.publish(launch_.q.load(shared_.q, place.sequence.queries_of(place.head), place.rows.begin,
                              q_.filled()));
    while (key != LiveTiles::kNone) {
      const int after_next = next == LiveTiles::kNone ? next : load_k(next);
      const unsigned bytes =
          launch_.v.load_values(shared_.v[v_.acquire()], launch_.p.v, keys(), key, v_.filled());
      if (bytes == 0) finish_copies();
      v_.publish(bytes);
      key = next, next = after_next;
    }
  }

  Shared& shared_;
  const ForwardLaunch& launch_;
  Filler<1> q_{shared_.q_ring};
  Filler<kStages> k_{shared_.k_ring}, v_{shared_.v_ring};
};

template <typename V>
class Forward<V>::Consumer {
 public:
  __device__ Consumer(Shared& shared, const ForwardLaunch& launch)
      : shared_(shared), p_(launch.p), scale_(launch.scale) {}

  __device__ __forceinline__ void run() {
    if (products_.group() == kConsumers - 1) pass_turn();
    for (;; plans_.release()) {
      const Plan& plan = shared_.plans[plans_.acquire()];
      const Place& place = plan.place();
      if (plan.is_end()) break;
      Out out;
      Softmax softmax;
      if (plan.has_steps()) attend(plan, softmax, out);
      finish_rows<typename V::Score>(softmax, out, plan.head.sink, p_, place);
      store_by_warp<T>(out, shared_.by_warp, place.sequence.per_query(p_.out, place.head),
                       place.rows.begin);
    }
    if (products_.group() == 0) await_turn();  // so that no barrier is left half full
  }

 private:
  // While one warpgroup's products run, the others take their softmax.
  __device__ __forceinline__ void attend(const Plan& plan, Softmax& softmax, Out& out) {
    Scores scores;
    Weights<T, Scores> weights;
    q_.acquire();
    Step step = start_scores(scores);
    finish(scores);
    to_weights(scores, plan, step, softmax);
    weights.round_from(scores);

    while (!step.is_last) {
      await_turn();
      if constexpr (!kOverlap) {
        start_values(out, weights);
        finish_values(out);
      }
      step = start_scores(scores);
      if constexpr (kOverlap) start_values(out, weights);
      pass_turn();

      finish<kOverlap>(scores);
      const auto shrink = to_weights(scores, plan, step, softmax);
      if constexpr (kOverlap) {
        // ptxas would move the wait for P V ahead of softmax, but it moves nothing across a loop.
        pin(scores);
        v_.acquire();
        finish_values(out);
      }
      shrink.rescale(out);
      weights.round_from(scores);
    }
    start_values(out, weights);
    finish_values(out);
  }

  __device__ __forceinline__ Step start_scores(Scores& scores) {
    const int stage = k_.acquire();
    products_.start(scores, operand(shared_.q), transposed(shared_.k[stage]));
    return shared_.steps[stage];
  }

  // Q K^T has ended, so K is free, and after the last tile Q.
  __device__ __forceinline__ auto to_weights(Scores& scores, const Plan& plan, Step step,
                                             Softmax& softmax) {
    k_.release();
    if (step.is_last) q_.release();
    const Range& queries = plan.place().rows;
    if constexpr (V::kGeneral) {
      V::Score::apply(scores, shared_.by_warp, p_, plan.head, queries, step.first);
      const auto shrink = softmax.update(scores);
      KeptWeights<Scores>(p_, plan.head.dropout, queries.begin, step.first).drop(p_, scores);
      return shrink;
    } else {
      const Range keys{step.first, step.first + kKeys};
      if (step.on_edge) {
        if (step.is_masked) key_mask_tile(scores, plan.head.mask, keys.begin);
        hide_on_edge(scores, plan.head.visible, queries, keys);
      }
      return softmax.update(scores, scale_);
    }
  }

  __device__ __forceinline__ void start_values(Out& out, const Weights<T, Scores>& weights) {
    products_.start_onto(out, weights, operand(shared_.v[v_.acquire()]));
  }

  __device__ __forceinline__ void finish_values(Out& out) {
    finish(out);
    v_.release();
  }

  // Each warpgroup waits at a barrier of its own for the one before it.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (kTakeTurns) ptx::wait_at_barrier(own_barrier_, 2 * ptx::kGroupThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kTakeTurns) ptx::arrive_at_barrier(next_barrier_, 2 * ptx::kGroupThreads);
  }
  __device__ __forceinline__ static unsigned barrier_of(int groups_ahead) {
    const unsigned group = ptx::fresh_thread_index() / ptx::kGroupThreads + groups_ahead;
    return kFirstConsumerBarrier + group % kConsumers;
  }

  Shared& shared_;
  const AttentionParams& p_;
  const float& scale_;
  const Products<V::kGeneral> products_;
  const unsigned own_barrier_ = barrier_of(0), next_barrier_ = barrier_of(1);
  Reader<2> plans_{shared_.plan_ring};
  Reader<1> q_{shared_.q_ring};
  Reader<kStages> k_{shared_.k_ring}, v_{shared_.v_ring};
};

template <typename V, typename F = Forward<V>>
__global__ __launch_bounds__(F::kThreads,
                             1) void hopper_forward(const __grid_constant__ ForwardLaunch launch) {
  if constexpr (ptx::kHasWarpgroups) {
    auto& shared = dynamic_shared<typename F::Shared>();
    take_roles<F::kConsumers, kTuning<V>.forward.registers>(
        shared, [&] { F::make_plans(shared, launch); },
        [&] { typename F::Loader(shared, launch).run(); },
        [&] { typename F::Consumer(shared, launch).run(); });
  }
}

}  // namespace

void launch_forward(const Backend& backend, const AttentionParams& p) {
  with_16_bit_variant(p, [&](auto variant) {
    using V = decltype(variant);
    using F = Forward<V>;
    const int64_t kv_bytes = int64_t{p.k.rows} * 2 * (p.k.columns + p.v.columns);
    const Schedule schedule(p, TileGrid::kQueries, F::kQueries, F::kKeys, backend.multiprocessors(),
                            {}, kCachedBytes * group_size(p) / kv_bytes);
    launch_persistent<F::kConsumers, hopper_forward<V>>(
        backend, sizeof(typename F::Shared),
        ForwardLaunch{{schedule, p},
                      V::Score::scale_of(p),
                      {p.q, F::kQueries},
                      TileSource::of_cache(p.k, F::kKeys),
                      TileSource::of_cache(p.v, F::kKeys)});
  });
}

}  // namespace attnhead::cuda::sm90

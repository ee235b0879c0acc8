// Fused attention on Hopper, forward. A producer warp finds each tile of queries and the keys that
// it sees, and loads them. Each consumer warpgroup owns 64 of the queries.
#include "cuda/fused/finish_rows.cuh"
#include "cuda/fused/kernels.h"
#include "cuda/fused/variant.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/tile_source.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace attnhead::cuda::sm90 {
namespace {

struct ForwardLaunch {
  TileSource q, k, v;
  Schedule schedule;
  AttentionParams p;
};

// One tile of queries. Empty rows tell the consumers that there are no more.
struct Plan {
  Place place;
  Head<float> head;
  int first_key;
};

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
      plan_ring.initialize(warps), q_ring.initialize(warps);
      k_ring.initialize(warps), v_ring.initialize(warps);
    }
  };

  class Producer;
  class Consumer;
};

template <typename V>
class Forward<V>::Producer {
 public:
  __device__ Producer(Shared& shared, const ForwardLaunch& launch)
      : shared_(shared), launch_(launch) {}

  __device__ __forceinline__ void run() {
    const AttentionParams& p = launch_.p;
    launch_.schedule.template for_each_tile<TileGrid::kQueries>([&](unsigned tile) {
      Plan& plan = shared_.plans[plans_.acquire()];
      write_by_one_lane([&] { plan.place = TileGrid(p, TileGrid::kQueries, kQueries)[tile]; });
      if (plan.place.rows.empty()) return;
      write_by_one_lane(
          [&] { new (&plan.head) Head<float>(p, plan.place.sequence, plan.place.head); });
      write_by_one_lane([&] { plan.first_key = next_keys(plan, 0); });
      plans_.publish();
      if (plan.first_key != LiveTiles::kNone) load_tiles(plan);
    });
    Plan& end = shared_.plans[plans_.acquire()];
    write_by_one_lane([&] { end.place.rows = {0, 0}; });
    plans_.publish();
  }

 private:
  __device__ __forceinline__ static int next_keys(const Plan& plan, int key) {
    return plan.head.template next_keys<V::kGeneral>(plan.place.rows, key, kKeys, kKeys);
  }

  // K runs one tile ahead of V, as the consumers use them. The first K goes before Q, whose place
  // is free later.
  __device__ __forceinline__ void load_tiles(const Plan& plan) {
    const Sequence& sequence = plan.place.sequence;
    const int kv_head = plan.place.head / group_size(launch_.p);
    const auto keys = [&] { return sequence.keys_of(kv_head); };
    const auto load_k = [&](int key) {
      const int next = next_keys(plan, key + kKeys), stage = k_.acquire();
      if (is_first_lane()) shared_.steps[stage] = {key, next == LiveTiles::kNone};
      k_.publish(launch_.k.load(shared_.k[stage], keys(), key, k_.filled()));
      return next;
    };

    int key = plan.first_key, next = load_k(key);
    q_.acquire();
    q_.publish(launch_.q.load(shared_.q, sequence.queries_of(plan.place.head),
                              plan.place.rows.begin, q_.filled()));
    while (key != LiveTiles::kNone) {
      const int after_next = next == LiveTiles::kNone ? next : load_k(next);
      const unsigned bytes =
          launch_.v.load_clean(shared_.v[v_.acquire()], launch_.p.v, keys(), key, v_.filled());
      if (bytes == 0) finish_copies();
      v_.publish(bytes);
      key = next, next = after_next;
    }
  }

  Shared& shared_;
  const ForwardLaunch& launch_;
  Filler<2> plans_{shared_.plan_ring};
  Filler<1> q_{shared_.q_ring};
  Filler<kStages> k_{shared_.k_ring}, v_{shared_.v_ring};
};

template <typename V>
class Forward<V>::Consumer {
 public:
  __device__ Consumer(Shared& shared, const AttentionParams& p) : shared_(shared), p_(p) {}

  __device__ __forceinline__ void run() {
    if (products_.group() == kConsumers - 1) pass_turn();
    for (;; plans_.release()) {
      const Plan& plan = shared_.plans[plans_.acquire()];
      const Place& place = plan.place;
      if (place.rows.empty()) break;
      Out out;
      Softmax softmax;
      if (plan.first_key != LiveTiles::kNone) attend(plan, softmax, out);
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
    const Range queries = plan.place.rows;
    V::Score::apply(scores, shared_.by_warp, p_, plan.head, queries, step.first);
    const auto shrink = softmax.update(scores);
    if constexpr (V::kGeneral) {
      KeptWeights<Scores>(p_, plan.head.dropout, queries.begin, step.first).drop(p_, scores);
    }
    return shrink;
  }

  __device__ __forceinline__ void start_values(Out& out, const Weights<T, Scores>& weights) {
    products_.start_onto(out, weights, operand(shared_.v[v_.acquire()]));
  }

  __device__ __forceinline__ void finish_values(Out& out) {
    finish(out);
    v_.release();
  }

  // Warpgroup g waits at barrier g + 1 for the one before it.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (kTakeTurns) ptx::wait_at_barrier(products_.group() + 1, 2 * ptx::kGroupThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    const int next = products_.group() + 1 == kConsumers ? 0 : products_.group() + 1;
    if constexpr (kTakeTurns) ptx::arrive_at_barrier(next + 1, 2 * ptx::kGroupThreads);
  }

  Shared& shared_;
  const AttentionParams& p_;
  const Products<V::kGeneral> products_;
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
        shared, [&] { typename F::Producer(shared, launch).run(); },
        [&] { typename F::Consumer(shared, launch.p).run(); });
  }
}

}  // namespace

void launch_forward(const Backend& backend, const AttentionParams& p) {
  with_variant(p, [&](auto variant) {
    using F = Forward<decltype(variant)>;
    const int64_t kv_bytes = int64_t{p.k.rows} * 2 * (p.k.columns + p.v.columns);
    const Schedule schedule(p, TileGrid::kQueries, F::kQueries,
                            ceil_div<int64_t>(kv_bytes, group_size(p)));
    launch_persistent<F::kConsumers, hopper_forward<decltype(variant)>>(
        backend, sizeof(typename F::Shared),
        ForwardLaunch{{p.q, F::kQueries}, {p.k, F::kKeys}, {p.v, F::kKeys}, schedule, p});
  });
}

}  // namespace attnhead::cuda::sm90

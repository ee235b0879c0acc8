// Fused attention on Hopper, backward: dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
// Two consumer warpgroups keep one tile of keys' dK and dV in registers. A producer warp loads the
// queries that see those keys, in every head of the group.
#include "cuda/fused/kernels.h"
#include "cuda/fused/score_gradients.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/tile_source.cuh"

namespace attnhead::cuda::sm90 {
namespace {

struct BackwardLaunch {
  TileSource q, grad_out, k, v;
  Schedule schedule;
  AttentionBackwardParams p;
};

// One tile of keys, and one head of its group. Empty rows tell the consumers that there are no
// more.
struct Plan {
  Place place;
  BackwardHead head;
  int first_query;
};

template <typename V>
struct Backward {
  using T = typename V::Element;
  static constexpr int kConsumers = 2, kThreads = (kConsumers + 1) * ptx::kGroupThreads;
  static constexpr int kQueries = kTuning<V>.backward.queries, kKeys = kTuning<V>.backward.keys;
  static constexpr int kStages = kTuning<V>.backward.stages;
  static constexpr bool kOverlap = kTuning<V>.backward.overlap;

  using Scores = GroupTile<kQueries, kKeys, kConsumers>;
  using PerKey = GroupTile<kKeys, V::kDim, kConsumers>;
  using PerQuery = GroupTile<kQueries, V::kDim, kConsumers>;
  static_assert(PerKey::kWarpColumns % 64 == 0 && PerQuery::kWarpColumns % 64 == 0,
                "an MN-major operand must start on a panel");

  struct Shared {
    Panels<T, kKeys, V::kDim> k, v;
    Panels<T, kQueries, V::kDim> q[kStages], grad_out[kStages];
    Panels<T, kQueries, kKeys> pattern, grad_scores;
    WarpStage by_warp[4 * kConsumers];
    RowTerms terms[kStages][kQueries];
    Plan plans[2];
    Step steps[kStages];
    Ring<2> plan_ring;
    Ring<1> key_ring;
    Ring<kStages> query_ring;

    __device__ void initialize(int warps) {
      plan_ring.initialize(warps), key_ring.initialize(warps), query_ring.initialize(warps);
    }
  };

  class Producer;
  class Consumer;
};

template <typename V>
class Backward<V>::Producer {
 public:
  __device__ Producer(Shared& shared, const BackwardLaunch& launch)
      : shared_(shared), launch_(launch), p_(launch.p) {}

  __device__ __forceinline__ void run() {
    launch_.schedule.template for_each_tile<TileGrid::kKeys>([&](unsigned tile) {
      ATTNHEAD_ROLLED
      for (int member = 0; member < group_size(p_); ++member) {
        Plan& plan = shared_.plans[plans_.acquire()];
        write_by_one_lane([&] { plan.place = TileGrid(p_, TileGrid::kKeys, kKeys)[tile]; });
        if (plan.place.rows.empty()) return;
        const int head = plan.place.head * group_size(p_) + member;
        write_by_one_lane([&] { new (&plan.head) BackwardHead(p_, plan.place.sequence, head); });
        write_by_one_lane([&] { plan.first_query = next_queries(plan, 0); });
        plans_.publish();
        // The first queries go before the keys, whose place is free later.
        int query = plan.first_query;
        if (query != LiveTiles::kNone) query = load_queries(plan, head, query);
        if (member == 0) load_keys(plan.place);
        while (query != LiveTiles::kNone) query = load_queries(plan, head, query);
      }
    });
    Plan& end = shared_.plans[plans_.acquire()];
    write_by_one_lane([&] { end.place.rows = {0, 0}; });
    plans_.publish();
  }

 private:
  __device__ __forceinline__ static int next_queries(const Plan& plan, int query) {
    return plan.head.template next_queries<V::kGeneral>(plan.place.rows, query, kQueries);
  }

  __device__ __forceinline__ void load_keys(const Place& place) {
    const Rows rows = place.sequence.keys_of(place.head);
    keys_.acquire();
    const unsigned bytes =
        launch_.k.load_clean(shared_.k, p_.k, rows, place.rows.begin, keys_.filled()) +
        launch_.v.load_clean(shared_.v, p_.v, rows, place.rows.begin, keys_.filled());
    finish_copies();
    keys_.publish(bytes);
  }

  // Returns the next live tile's first query.
  __device__ __forceinline__ int load_queries(const Plan& plan, int head, int query) {
    const int next = next_queries(plan, query + kQueries), stage = queries_.acquire();
    const Rows rows = plan.place.sequence.queries_of(head);
    const unsigned bytes =
        launch_.q.load_clean(shared_.q[stage], p_.q, rows, query, queries_.filled()) +
        launch_.grad_out.load_clean(shared_.grad_out[stage], p_.grad_out, rows, query,
                                    queries_.filled());
    ATTNHEAD_ROLLED
    for (int row = threadIdx.x % kWarpSize; row < kQueries; row += kWarpSize) {
      start_terms_load(shared_.terms[stage][row], plan.head, query + row);
    }
    if (is_first_lane()) shared_.steps[stage] = {query, next == LiveTiles::kNone};
    finish_copies();
    queries_.publish(bytes);
    return next;
  }

  Shared& shared_;
  const BackwardLaunch& launch_;
  const AttentionBackwardParams& p_;
  Filler<2> plans_{shared_.plan_ring};
  Filler<1> keys_{shared_.key_ring};
  Filler<kStages> queries_{shared_.query_ring};
};

template <typename V>
class Backward<V>::Consumer {
 public:
  __device__ Consumer(Shared& shared, const AttentionBackwardParams& p) : shared_(shared), p_(p) {}

  __device__ __forceinline__ void run() {
    for (; !plan().place.rows.empty(); plans_.release()) {
      PerKey grad_k, grad_v;
      keys_.acquire();
      for (int members = group_size(p_);; plans_.release()) {
        const Plan& own = plan();
        for (bool more = own.first_query != LiveTiles::kNone; more;)
          more = add_tile(own, grad_k, grad_v);
        if (--members == 0) break;
      }
      keys_.release();

      const Place& place = plan().place;
      grad_k.scale(p_.scale);
      store_by_warp<T>(grad_k, shared_.by_warp, place.sequence.per_key(p_.grad_k, place.head),
                       place.rows.begin);
      store_by_warp<T>(grad_v, shared_.by_warp, place.sequence.per_key(p_.grad_v, place.head),
                       place.rows.begin);
    }
  }

 private:
  __device__ __forceinline__ const Plan& plan() const { return shared_.plans[plans_.acquire()]; }

  // One tile of queries. Returns whether the head has more. Each meeting also frees the other
  // buffer: before it, every warp has waited for the products that read that one.
  __device__ __forceinline__ bool add_tile(const Plan& plan, PerKey& grad_k, PerKey& grad_v) {
    const int stage = queries_.acquire();
    const auto &q = shared_.q[stage], &grad_out = shared_.grad_out[stage];
    const Step step = shared_.steps[stage];
    ScoreGradients<V, Scores> tile{p_, plan.head, shared_.terms[stage], step.first,
                                   plan.place.rows.begin};

    Scores pattern, grad;
    products_.start(pattern, operand(q), transposed(shared_.k));
    if constexpr (kOverlap) products_.start(grad, operand(grad_out), transposed(shared_.v));
    finish<kOverlap>(pattern);
    tile.to_pattern(pattern, shared_.by_warp, shared_.pattern, shared_.grad_scores, [] { meet(); });
    if constexpr (!kOverlap) products_.start(grad, operand(grad_out), transposed(shared_.v));
    meet();

    products_.start_onto(grad_v, transposed(shared_.pattern), operand(grad_out));
    finish<1>(grad);
    tile.to_gradient(grad, pattern, shared_.grad_scores);
    finish(grad_v);
    meet();

    PerQuery grad_q;
    products_.start(grad_q, operand(shared_.grad_scores), operand(shared_.k));
    products_.start_onto(grad_k, transposed(shared_.grad_scores), operand(q));
    finish<1>(grad_q);
    add_to_grad_q<true>(grad_q, plan.head, step.first);
    finish(grad_k);
    queries_.release();
    return !step.is_last;
  }

  // After this, either warpgroup's products may read what both have written.
  __device__ __forceinline__ static void meet() {
    ptx::fence_for_async_use();
    ptx::wait_at_barrier(1, kConsumers * ptx::kGroupThreads);
  }

  Shared& shared_;
  const AttentionBackwardParams& p_;
  const Products<V::kGeneral> products_;
  Reader<2> plans_{shared_.plan_ring};
  Reader<1> keys_{shared_.key_ring};
  Reader<kStages> queries_{shared_.query_ring};
};

template <typename V, typename B = Backward<V>>
__global__ __launch_bounds__(B::kThreads, 1) void hopper_backward(
    const __grid_constant__ BackwardLaunch launch) {
  if constexpr (ptx::kHasWarpgroups) {
    auto& shared = dynamic_shared<typename B::Shared>();
    take_roles<B::kConsumers, kTuning<V>.backward.registers>(
        shared, [&] { typename B::Producer(shared, launch).run(); },
        [&] { typename B::Consumer(shared, launch.p).run(); });
  }
}

}  // namespace

void launch_backward(const Backend& backend, const AttentionBackwardParams& p) {
  with_variant(p, [&](auto variant) {
    using B = Backward<decltype(variant)>;
    // Q and dO in 16 bits, and dQ in 32.
    const int64_t row_bytes = 6 * p.q.columns + 2 * p.v.columns;
    const Schedule schedule(p, TileGrid::kKeys, B::kKeys, row_bytes * p.q.rows * group_size(p));
    launch_persistent<B::kConsumers, hopper_backward<decltype(variant)>>(
        backend, sizeof(typename B::Shared),
        BackwardLaunch{{p.q, B::kQueries},
                       {p.grad_out, B::kQueries},
                       {p.k, B::kKeys},
                       {p.v, B::kKeys},
                       schedule,
                       p});
  });
}

}  // namespace attnhead::cuda::sm90

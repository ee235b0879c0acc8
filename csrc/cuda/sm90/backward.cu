// Fused attention on Hopper, backward: dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
// Two consumer warpgroups keep one tile of keys' dK and dV in registers. The loader brings the
// queries that see those keys, in each of the tile's heads.
#include "cuda/sm90/backward_step.cuh"
#include "cuda/sm90/tile_source.cuh"

namespace attnhead::cuda::sm90 {
namespace {

struct BackwardLaunch : Scheduled<AttentionBackwardParams> {
  float scale;  // the Scorer's
  TileSource q, grad_out, k, v;
};

using Plan = sm90::Plan<BackwardHead>;

template <typename V>
__device__ __forceinline__ int next_queries(const BackwardLaunch& launch, const Plan& plan,
                                            int query) {
  return plan.head.next_queries(plan.place().rows, query, BackwardTiles<V>::kQueries,
                                launch.schedule.query_step);
}

template <typename V>
__device__ __forceinline__ void make_plans(typename BackwardTiles<V>::Shared& shared,
                                           const BackwardLaunch& launch) {
  plan_tasks(
      shared, launch,
      [&](Plan& plan) {
        const Sequence& sequence = plan.place().sequence;
        Head<float>* const head = &plan.head;
        write_by_one_lane([&] { new (head) Head<float>(launch.p, sequence, plan.head_index); });
        write_by_one_lane([&] {
          new (&plan.head.backward)
              HeadGradients(launch.p, sequence, plan.head_index, plan.work.q_copy);
        });
      },
      [&](const Plan& plan) {
        const int end = plan.head.visible.queries_seeing(plan.place().rows).end;
        return Range{next_queries<V>(launch, plan, plan.work.first_query), end};
      });
}

template <typename V, typename Tiles = BackwardTiles<V>>
class Loader {
 public:
  __device__ Loader(typename Tiles::Shared& shared, const BackwardLaunch& launch)
      : shared_(shared), launch_(launch), p_(launch.p) {}

  __device__ __forceinline__ void run() {
    load_plans<Tiles::kQueries>(shared_, [&](const Plan& plan, auto after_step) {
      // The first queries go before the keys, whose place is free later.
      bool lacks_keys = plan.head_index == plan.work.heads.begin;
      int query = plan.walk.begin;
      ATTNHEAD_ROLLED
      do {
        if (query != LiveTiles::kNone) {
          const int next = load_queries(plan, query);
          after_step(query, next);
          query = next;
        }
        if (lacks_keys) load_keys(plan.place());
        lacks_keys = false;
      } while (query != LiveTiles::kNone);
    });
  }

 private:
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
  __device__ __forceinline__ int load_queries(const Plan& plan, int query) {
    const int next = next_queries<V>(launch_, plan, query + launch_.schedule.query_step);
    const int stage = queries_.acquire();
    const Rows rows = plan.place().sequence.queries_of(plan.head_index);
    const unsigned bytes =
        launch_.q.load_clean(shared_.q[stage], p_.q, rows, query, queries_.filled()) +
        launch_.grad_out.load_clean(shared_.grad_out[stage], p_.grad_out, rows, query,
                                    queries_.filled());
    ATTNHEAD_ROLLED
    for (int row = ptx::fresh_thread_index() % kWarpSize; row < Tiles::kQueries; row += kWarpSize) {
      start_terms_load(shared_.terms[stage][row], plan.head, query + row);
    }
    const int key = plan.place().rows.begin;
    const bool on_edge = Tiles::kTransposed && plan.head.has_edge({query, query + Tiles::kQueries},
                                                                  {key, key + Tiles::kKeys});
    if (on_edge) find_seeing_queries(plan.head, key, query, shared_.seeing[stage]);
    if (is_first_lane()) shared_.steps[stage] = {query, next == LiveTiles::kNone, on_edge};
    finish_copies();
    queries_.publish(bytes);
    return next;
  }

  __device__ __forceinline__ static void find_seeing_queries(const BackwardHead& head,
                                                             int first_key, int query,
                                                             SeeingQueries* per_key) {
    ATTNHEAD_ROLLED
    for (int row = ptx::fresh_thread_index() % kWarpSize; row < Tiles::kKeys; row += kWarpSize) {
      const Range key{first_key + row, first_key + row + 1}, step{query, query + Tiles::kQueries};
      const bool is_shown = key.begin < head.visible.keys &&
                            (head.is_unmasked(key) || key_is_shown(head.mask, key.begin));
      const Range seeing =
          is_shown ? head.visible.queries_seeing(key).clipped(step).within(step) : Range{};
      per_key[row] = {short(seeing.begin), short(seeing.end)};
    }
  }

  typename Tiles::Shared& shared_;
  const BackwardLaunch& launch_;
  const AttentionBackwardParams& p_;
  Filler<1> keys_{shared_.key_ring};
  Filler<Tiles::kStages> queries_{shared_.query_ring};
};

template <typename V, typename Tiles = BackwardTiles<V>>
class Consumer {
  using PerKey = typename Tiles::PerKey;

 public:
  __device__ Consumer(typename Tiles::Shared& shared, const BackwardLaunch& launch)
      : shared_(shared), p_(launch.p), scale_(launch.scale) {}

  __device__ __forceinline__ void run() {
    for (; !next_plan().is_end(); plans_.release()) {
      PerKey grad_k, grad_v;
      keys().acquire();
      for (;; plans_.release()) {
        const Plan& plan = next_plan();
        for (bool more = plan.has_steps(); more; queries_.release()) {
          const int stage = queries_.acquire();
          BackwardStep<V>{shared_, p_, scale_, products_, plan, stage}.run(grad_k, grad_v);
          more = !shared_.steps[stage].is_last;
        }
        if (plan.ends_tile()) break;
      }
      keys().release();
      store(next_plan().work, grad_k, grad_v);
      if constexpr (Tiles::kTmaAdds) finish_additions();
    }
  }

 private:
  __device__ __forceinline__ const Plan& next_plan() const {
    return shared_.plans[plans_.acquire()];
  }

  // Made anew from the plan, for want of a register to keep its place in.
  __device__ __forceinline__ Reader<1> keys() const {
    return Reader<1>(shared_.key_ring, shared_.plans[plans_.stage()].tiles_before);
  }

  __device__ __forceinline__ void store(const Assignment& work, PerKey& grad_k, PerKey& grad_v) {
    grad_k.scale(p_.scale);
    if (p_.workspace.k_sums.present()) {
      return add_key_gradients<SumsLayout::kPanels>(p_, work, grad_k, grad_v);
    }
    const Place& place = work.place;
    const auto own = [&](const Tensor& x) { return place.sequence.per_key(x, place.head); };
    store_by_warp<typename V::Element>(grad_k, shared_.by_warp, own(p_.grad_k), place.rows.begin);
    store_by_warp<typename V::Element>(grad_v, shared_.by_warp, own(p_.grad_v), place.rows.begin);
  }

  typename Tiles::Shared& shared_;
  const AttentionBackwardParams& p_;
  const float& scale_;
  const Products<V::kGeneral> products_;
  Reader<2> plans_{shared_.plan_ring};
  Reader<Tiles::kStages> queries_{shared_.query_ring};
};

template <typename V, typename Tiles = BackwardTiles<V>>
__global__ __launch_bounds__(Tiles::kThreads, 1) void hopper_backward(
    const __grid_constant__ BackwardLaunch launch) {
  if constexpr (ptx::kHasWarpgroups) {
    auto& shared = dynamic_shared<typename Tiles::Shared>();
    take_roles<Tiles::kConsumers, kTuning<V>.backward.registers>(
        shared, [&] { make_plans<V>(shared, launch); }, [&] { Loader<V>(shared, launch).run(); },
        [&] { Consumer<V>(shared, launch).run(); });
  }
}

}  // namespace

int backward_key_tile(const Problem& p) {
  int keys = 0;
  with_16_bit_variant(p, [&](auto variant) { keys = BackwardTiles<decltype(variant)>::kKeys; });
  return keys;
}

void launch_backward(const Backend& backend, const AttentionBackwardParams& p) {
  with_16_bit_variant(p, [&](auto variant) {
    using V = decltype(variant);
    using Tiles = BackwardTiles<V>;
    const Splits splits = p.workspace.splits;
    // Q and dO in 16 bits, and dQ in 32.
    const int64_t head_bytes = int64_t{p.q.rows} * (6 * p.q.columns + 2 * p.v.columns);
    const Schedule schedule(p, TileGrid::kKeys, Tiles::kQueries, Tiles::kKeys,
                            backend.multiprocessors(), splits,
                            kCachedBytes / head_bytes / (group_size(p) / splits.heads));
    BackwardLaunch launch{{schedule, p},          V::Score::scale_of(p),
                          {p.q, Tiles::kQueries}, {p.grad_out, Tiles::kQueries},
                          {p.k, Tiles::kKeys},    {p.v, Tiles::kKeys}};
    for (; int(launch.schedule.round) < splits.rounds; ++launch.schedule.round) {
      launch_persistent<Tiles::kConsumers, hopper_backward<V>>(
          backend, sizeof(typename Tiles::Shared), launch);
    }
  });
}

}  // namespace attnhead::cuda::sm90

// Fused attention, forward. A block owns one tile of queries and walks over the keys they see.
#pragma once

#include "cuda/fused/finish_rows.cuh"
#include "cuda/fused/kernels.h"
#include "cuda/fused/variant.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/kv_loader.cuh"
#include "cuda/tile/multiply.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace attnhead::cuda::sm80 {
namespace {

template <typename V, typename Kv>
struct ForwardTiles {
  static constexpr int kQueries = V::kDim <= 128 && !V::kFloat32 ? 128 : 64;
  // 32 queries a warp halve the reads of K and V from shared memory, where registers allow it.
  static constexpr int kWarpQueries = kQueries == 128 && !V::kGeneral ? 32 : 16;
  // Beside a 32 x 128 output, a warp's scores for 64 keys would spill. In float32 they would leave
  // shared memory for only one block.
  static constexpr int kKeys = (kWarpQueries == 32 || V::kFloat32) && V::kDim == 128 ? 32 : 64;
  static constexpr int kWarps = kQueries / kWarpQueries, kThreads = kWarps * kWarpSize;

  using Scores = RegisterTile<kQueries, kKeys, kWarps, 1>;
  using Out = RegisterTile<kQueries, V::kDim, kWarps, 1>;

  struct Shared {
    SharedTile<typename V::Element, kQueries, V::kDim> q;  // at the end, the output
    SharedTile<typename V::Element, kKeys, V::kDim> k, v;
    typename V::Score::template Shared<kWarps> for_mask;
    Place place;
    Head<float, Kv> head;
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "sm_86 and sm_89 have no more");
};

template <typename V, typename Kv, typename Tiles = ForwardTiles<V, Kv>>
__global__ __launch_bounds__(Tiles::kThreads) void fused_forward(
    const Scheduled<AttentionParams> launch) {
  if constexpr (ptx::kHasTensorCores) {
    const AttentionParams& p = launch.p;
    constexpr int kThreads = Tiles::kThreads, kKeys = Tiles::kKeys;
    auto& shared = dynamic_shared<typename Tiles::Shared>();
    const Place& place = broadcast(shared.place, [&] {
      const Place own = launch.schedule.assigned(p, blockIdx.x).place;
      shared.head = Head<float, Kv>(p, own.sequence, own.head);
      shared.head.find_unmasked_keys(p);
      return own;
    });
    if (place.rows.empty()) return;
    const Head<float, Kv>& head = shared.head;
    const auto next_keys = [&](int key) { return head.next_keys(place.rows, key, kKeys, kKeys); };

    typename Tiles::Out out;
    OnlineSoftmax<typename Tiles::Scores, typename V::Score> softmax;
    KvLoader<kThreads, decltype(shared.k), Kv> loader(p);
    int key = next_keys(0);
    start_load<kThreads>(shared.q, head.q, place.rows.begin);
    if (key != head.kNone) loader.start(shared.k, head.k, key);

    // V loads while Q K^T runs, and the next K while softmax and P V run.
    for (int next; key != head.kNone; key = next) {
      loader.finish(shared.k);
      loader.start(shared.v, head.v, key);
      next = next_keys(key + kKeys);
      typename Tiles::Scores scores;
      multiply_onto(scores, operand(shared.q), transposed(shared.k));

      loader.finish(shared.v);
      if (next != head.kNone) loader.start(shared.k, head.k, next);
      V::Score::apply(scores, shared.for_mask, p, head, place.rows, key);
      softmax.update(scores).rescale(out);
      if constexpr (V::kGeneral) {
        KeptWeights<typename Tiles::Scores>(p, head.dropout, place.rows.begin, key).drop(p, scores);
      }
      multiply_onto(out, rounded<typename V::Element>(scores), operand(shared.v));
    }

    finish_rows<typename V::Score>(softmax, out, head.sink, p, place);
    finish_loads();  // Q is still on its way if the loop never ran
    out.round_into(shared.q);
    __syncthreads();
    store<kThreads>(shared.q, place.sequence.per_query(p.out, place.head), place.rows.begin);
  }
}

}  // namespace

template <typename Kv>
void launch_forward(const Backend& backend, const AttentionParams& p) {
  with_variant(p, [&](auto variant) {
    using Tiles = ForwardTiles<decltype(variant), Kv>;
    const Schedule schedule(p, TileGrid::kQueries, Tiles::kQueries, Tiles::kKeys,
                            2 * backend.multiprocessors());
    launch(backend, fused_forward<decltype(variant), Kv>, schedule.tasks(), Tiles::kThreads,
           sizeof(typename Tiles::Shared), {schedule, p});
  });
}

}  // namespace attnhead::cuda::sm80

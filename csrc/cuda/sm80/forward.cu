// Fused attention, forward. A block owns one tile of queries and walks over the keys they see.
#include "cuda/sm80/dispatch.cuh"
#include "cuda/tile/multiply.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace attnhead::cuda::sm80 {
namespace {

template <typename V>
struct ForwardTiles {
  static constexpr int kQueries = V::kDim <= 128 ? 128 : 64;
  // 32 queries a warp halve the reads of K and V from shared memory, where registers allow it.
  static constexpr int kWarpQueries = V::kDim <= 128 && !V::kMasked ? 32 : 16;
  // Beside a 32 x 128 output, a warp's scores for 64 keys would spill.
  static constexpr int kKeys = kWarpQueries == 32 && V::kDim == 128 ? 32 : 64;
  static constexpr int kWarps = kQueries / kWarpQueries, kThreads = kWarps * kWarpSize;

  using Scores = RegisterTile<kQueries, kKeys, kWarps, 1>;
  using Out = RegisterTile<kQueries, V::kDim, kWarps, 1>;

  struct Shared {
    SharedTile<typename V::Element, kQueries, V::kDim> q;  // at the end, the output
    SharedTile<typename V::Element, kKeys, V::kDim> k, v;
    typename V::Score::template Shared<kWarps> for_mask;
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "sm_86 and sm_89 have no more");
};

template <typename V, typename Tiles = ForwardTiles<V>>
__global__ __launch_bounds__(Tiles::kThreads) void fused_forward(const AttentionParams p) {
  if constexpr (ptx::kHasTensorCores) {
    constexpr int kThreads = Tiles::kThreads, kKeys = Tiles::kKeys;
    auto& shared = dynamic_shared<typename Tiles::Shared>();
    // Last tile first: under a causal limit it is the longest.
    const RowTile block(p.q, Tiles::kQueries, gridDim.x - 1 - blockIdx.x);
    const Range queries{block.first_row, block.first_row + Tiles::kQueries};
    const Range seen = p.visible.keys_seen_by(queries);
    const Matrix k = p.k.shared_matrix(block.batch, block.head, p.q.heads);
    const Matrix v = p.v.shared_matrix(block.batch, block.head, p.q.heads);

    typename Tiles::Out out;
    OnlineSoftmax<typename Tiles::Scores, typename V::Score> softmax;
    start_load<kThreads>(shared.q, block.of(p.q), queries.begin);
    start_load<kThreads>(shared.k, k, seen.begin);

    // V loads while Q K^T runs, and the next K while softmax and P V run.
    for (int key = seen.begin; key < seen.end; key += kKeys) {
      finish_loads();
      start_load<kThreads>(shared.v, v, key);
      typename Tiles::Scores scores;
      multiply_onto(scores, operand(shared.q), transposed(shared.k));

      finish_loads();
      if (key + kKeys < seen.end) start_load<kThreads>(shared.k, k, key + kKeys);
      V::Score::apply(scores, shared.for_mask, p, block.batch, block.head, queries,
                      {key, key + kKeys});
      softmax.update(scores, out);
      multiply_onto(out, rounded<typename V::Element>(scores), operand(shared.v));
    }

    softmax.finish(out, block.of(p.row_state), queries.begin);
    finish_loads();  // Q is still on its way if the loop never ran
    out.round_into(shared.q);
    __syncthreads();
    store<kThreads>(shared.q, block.of(p.out), queries.begin);
  }
}

}  // namespace
}  // namespace attnhead::cuda::sm80

void attnhead::cuda::Backend::run(const AttentionParams& p) const {
  sm80::with_variant(*this, p, [&](auto variant) {
    using Tiles = sm80::ForwardTiles<decltype(variant)>;
    launch(*this, sm80::fused_forward<decltype(variant)>, row_tile_count(p.q, Tiles::kQueries),
           Tiles::kThreads, sizeof(typename Tiles::Shared), p);
  });
}

// Attention for a few queries over a dense cache, or for any number over pages. A block is one
// DecodeTask, and a second kernel joins the splits.
#include "common/decode_task.h"
#include "cuda/fused/kernels.h"
#include "cuda/fused/variant.cuh"
#include "cuda/logit.cuh"
#include "cuda/tile/multiply.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/paged_tile.cuh"

namespace attnhead::cuda::sm80 {
namespace {

constexpr int kWarps = kDecodeRows / 16, kThreads = kWarps * kWarpSize;
using Scores = RegisterTile<kDecodeRows, kDecodeKeys, kWarps, 1>;

template <typename Kv>
struct Plan {
  DecodeTask task;
  Sequence sequence;
  LiveTiles live;
  Kv k, v;

  __device__ explicit Plan(const DecodeParams& p)
      : task(p, blockIdx.x),
        sequence(task.sequence(p)),
        live(p, sequence, task.heads(p)),
        k(p.k, sequence, task.kv_head),
        v(p.v, sequence, task.kv_head) {}
};

template <typename T, int Dim, typename Kv>
struct DecodeShared {
  SharedTile<T, kDecodeRows, Dim> q;
  SharedTile<T, kDecodeKeys, Dim> k, v;
  Plan<Kv> plan;
};

// Each row comes from its own head.
template <typename Tile>
__device__ __forceinline__ void start_query_load(Tile& tile, const Problem& p,
                                                 const DecodeTask& task) {
  constexpr int kWidth = kChunk<typename Tile::Element>, kChunksPerRow = Tile::kColumns / kWidth;
  ATTNHEAD_ROLLED
  for (int chunk = threadIdx.x; chunk < kDecodeRows * kChunksPerRow; chunk += kThreads) {
    const int row = chunk / kChunksPerRow, column = chunk % kChunksPerRow * kWidth;
    ptx::copy_async(ptx::shared_address(&tile) + Tile::offset(row, column),
                    p.q.matrix(task.batch, task.head(p, row)).address(task.query(p, row), column),
                    row < task.rows.size() && column < p.q.columns);
  }
}

template <typename T>
__device__ __forceinline__ void scale_into_logits(
    Scores& scores, const Problem& p, const LiveTiles& live, Range all,
    const Query<float> (&queries)[Scores::kThreadRows], int key) {
  const Range keys{key, key + kDecodeKeys};
  scores.scale(p.scale);
  // With a window for each head, `live` is their union, whose edges are not each head's.
  const bool may_hide = p.windows.present() || live.visible.on_edge(all, keys);
  if (!TransformSteps(p).any() && !may_hide && !live.summary.changes(all, keys)) return;
  scores.for_each([&](float& score, int i, int j) {
    score = logit<T>(p, queries[i], key + Scores::column(j), score);
  });
}

template <typename T, int Dim, typename Kv>
__global__ __launch_bounds__(kThreads) void decode(const DecodeParams p) {
  if constexpr (ptx::kHasTensorCores) {
    auto& shared = dynamic_shared<DecodeShared<T, Dim, Kv>>();
    const Plan<Kv>& plan = broadcast(shared.plan, [&] { return Plan<Kv>(p); });
    const DecodeTask& task = plan.task;
    if (task.rows.empty()) return;
    // Warps with no row only help to load.
    const bool has_rows = Scores::warp_row() < task.rows.size();
    Query<float> queries[Scores::kThreadRows];
#pragma unroll
    for (int i = 0; i < Scores::kThreadRows; ++i) {
      const int row = smaller(Scores::row(i), task.rows.size() - 1);
      queries[i] = Query<float>::of(p, plan.sequence, task.head(p, row), task.query(p, row));
    }

    RegisterTile<kDecodeRows, Dim, kWarps, 1> out;
    OnlineSoftmax<Scores, Scorer<T, true>> softmax;
    int key = task.first_keys(p, plan.live);
    if (key != LiveTiles::kNone) {
      start_query_load(shared.q, p, task);
      start_load<kThreads>(shared.k, plan.k, key);
    }
    for (int next; key != LiveTiles::kNone; key = next) {
      finish_loads();
      start_load<kThreads>(shared.v, plan.v, key);
      next = task.next_keys(p, plan.live, key);
      Scores scores;
      if (has_rows) multiply_onto(scores, operand(shared.q), transposed(shared.k));

      finish_loads();
      if (next != LiveTiles::kNone) start_load<kThreads>(shared.k, plan.k, next);
      if (!has_rows) continue;
      scale_into_logits<T>(scores, p, plan.live, task.queries, queries, key);
      softmax.update(scores).rescale(out);
      multiply_onto(out, rounded<T>(scores), operand(shared.v));
    }

    softmax.for_each_row([&](int i, float max, float sum) {
      if (Scores::row(i) >= task.rows.size()) return;
      const Matrix partial = task.partial(p, Scores::row(i));
#pragma unroll
      for (int j = 0; j < out.kThreadColumns; ++j) {
        if (out.column(j) < p.v.columns) partial.at<float>(0, out.column(j)) = out.values[i][j];
      }
      if (out.column(0) != 0) return;
      partial.at<float>(0, p.v.columns) = max, partial.at<float>(0, p.v.columns + 1) = sum;
    });
  }
}

template <typename Kv>
void launch_for(const Backend& backend, const DecodeParams& p) {
  with_variant(p, [&](auto variant) {
    using T = typename decltype(variant)::Element;
    constexpr int kDim = decltype(variant)::kDim;
    launch(backend, decode<T, kDim, Kv>, DecodeTask::count(p), kThreads,
           sizeof(DecodeShared<T, kDim, Kv>), p);
  });
}

}  // namespace

void launch_decode(const Backend& backend, const DecodeParams& p) {
  p.is_paged() ? launch_for<KvPages>(backend, p) : launch_for<KvRows>(backend, p);
}

}  // namespace attnhead::cuda::sm80

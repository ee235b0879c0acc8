// From Q K^T to logits. Forward and backward share this, so both get the same bits: each step is
// rounded by itself, and never fused into the next.
#pragma once

#include "cuda/logit.cuh"
#include "cuda/tile/mask.cuh"

namespace attnhead::cuda {

// For forward, which needs no derivatives. Backward has its own in fused/score_gradients.cuh.
struct NoDerivatives {
  template <typename Tile, typename Curve>
  __device__ __forceinline__ void apply(Tile& scores, Curve curve) {
    scores.for_each([=](float& value, int, int) {
      float score[] = {value}, unused[1];
      curve(CurveMath{}, score, unused);
      value = score[0];
    });
  }
};

// Sets the scores of the keys that a query does not see to -inf.
template <typename Tile>
__device__ __forceinline__ void hide_on_edge(Tile& scores, const Visible& visible, Range queries,
                                             Range keys) {
  const auto corner = Tile::fresh_corner();
  const int query = queries.begin + corner.row, key = keys.begin + corner.column;
  if (visible.on_late_edge(queries, keys)) {
    scores.for_each([&](float& score, int i, int j) {
      const int end = visible.keys_seen_by(query + Tile::row_step(i)).end;
      score = hide_unless(Tile::column_step(j) < end - key, score);
    });
  }
  if (visible.on_early_edge(queries, keys)) {
    scores.for_each([&](float& score, int i, int j) {
      const Range gap = visible.keys_seen_by(query + Tile::row_step(i)).gap.within({key, key});
      score = hide_unless(!gap.contains(Tile::column_step(j)), score);
    });
  }
}

// A tile of scores in registers, as common/transform.h wants it. T is the inputs' type.
template <typename T, typename Tile, typename Stages, typename Derivatives, typename Kv>
struct TileScores {
  Tile& scores;
  Stages& stages;
  Derivatives& derivatives;
  const Problem& p;
  const Head<float, Kv>& head;
  const Range queries, keys;

  template <typename Curve>
  __device__ __forceinline__ void apply_curve(Curve curve) {
    derivatives.apply(scores, curve);
  }

  template <typename Bias>
  __device__ __forceinline__ void add_bias(Bias bias) {
    const auto corner = Tile::fresh_corner();
    const float first =
        keys.begin + corner.column - (head.visible.position + queries.begin + corner.row);
    scores.for_each([=](float& score, int i, int j) {
      score = __fadd_rn(score, bias(first + (Tile::column_step(j) - Tile::row_step(i))));
    });
  }
  __device__ __forceinline__ float slope() const { return head.slope; }

  __device__ __forceinline__ void apply_mask() {
    if (!head.summary.changes(queries, keys)) return;
    if (has_sparse_mask(p))
      return sparse_mask_tile(scores, p, head.mask, queries.begin, keys.begin);
    const unsigned warp = ptx::fresh_thread_index() / kWarpSize;
    const Matrix mask = head.mask.block({queries.begin + Tile::warp_row(warp), head.q.rows},
                                        {keys.begin + Tile::warp_column(warp), head.k.keys()});
    with_mask_type<T>(p.mask.dtype,
                      [&](auto type) { mask_tile<decltype(type)>(scores, mask, stages[warp]); });
  }

  __device__ __forceinline__ void hide_unseen() {
    if (head.visible.on_edge(queries, keys)) hide_on_edge(scores, head.visible, queries, keys);
  }
};

// Plain kernels fold log2(e) into the scale, and have logits in base 2. General ones stay in base e
// until the row's shift is subtracted, or a mask value near -FLT_MAX would overflow.
template <typename T, bool General>
struct Scorer {
  static constexpr float kLog2E = 1.4426950408889634f;
  static constexpr float kUnit = General ? 1 : 0.6931471805599453f;  // of logits, in nats

  // The shared memory that `apply` needs in a block of so many warps.
  struct Nothing {};
  template <int Warps>
  using Shared = std::conditional_t<General, WarpStage[Warps], Nothing>;

  // From Q K^T to a scaled score.
  ATTNHEAD_INLINE static float scale_of(const Problem& p) {
    return General ? float(p.scale) : float(p.scale) * kLog2E;
  }

  // `difference` is a logit minus its row's shift.
  __device__ static float exp(float difference) {
    return ptx::exp2(General ? difference * kLog2E : difference);
  }

  // The tile starts at the first of `queries` and at `key`, and may hang over the ends.
  template <typename Tile, typename Stages, typename Kv, typename Derivatives = NoDerivatives>
  __device__ __forceinline__ static void apply(Tile& scores, Stages& stages, const Problem& p,
                                               const Head<float, Kv>& head, Range queries, int key,
                                               Derivatives derivatives = {}) {
    const float scale = scale_of(p);
    scores.for_each([=](float& score, int, int) { score = __fmul_rn(score, scale); });
    const Range keys{key, key + Tile::kColumns};
    if constexpr (General) {
      TileScores<T, Tile, Stages, Derivatives, Kv> tile{scores, stages,  derivatives, p,
                                                        head,   queries, keys};
      to_logits<float>(p, tile);
    } else if (head.has_edge(queries, keys)) {
      if (!head.is_unmasked(keys)) key_mask_tile(scores, head.mask, key);
      hide_on_edge(scores, head.visible, queries, keys);
    }
  }
};

}  // namespace attnhead::cuda

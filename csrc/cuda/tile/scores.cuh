// From Q K^T to scores. Forward and backward share this, so both get the same bits.
#pragma once

#include "common/params.h"
#include "cuda/tile/mask.cuh"

namespace attnhead::cuda {

// Without a mask, log2(e) is folded into the scale and scores are in base 2. With one they stay in
// base e until the row's shift is subtracted, or a mask value near -FLT_MAX would overflow.
template <typename T, bool Masked>
struct Scorer {
  static constexpr float kLog2E = 1.4426950408889634f;

  // The shared memory that `apply` needs in a block of so many warps.
  struct Nothing {};
  template <int Warps>
  using Shared = std::conditional_t<Masked, MaskStage[Warps], Nothing>;

  // `difference` is a score minus its row's shift.
  __device__ static float exp(float difference) {
    return ptx::exp2(Masked ? difference * kLog2E : difference);
  }

  // The tile covers `queries` and `keys`, which may hang over the ends.
  template <typename Tile, typename Stages>
  __device__ __forceinline__ static void apply(Tile& scores, Stages& stages,
                                               const AttentionParams& p, int batch, int head,
                                               Range queries, Range keys) {
    // Rounded here, not fused into the subtraction: the largest score must give exactly exp(0).
    const float scale = Masked ? float(p.scale) : float(p.scale) * kLog2E;
    scores.for_each([=](float& score, int, int) { score = __fmul_rn(score, scale); });

    if constexpr (Masked) {
      const Matrix mask = p.mask.matrix(batch, head)
                              .block({queries.begin + Tile::warp_row(), p.q.rows},
                                     {keys.begin + Tile::warp_column(), p.k.rows});
      with_mask_type<T>(mask.dtype, [&](auto type) {
        mask_tile<decltype(type)>(scores, mask, stages[threadIdx.x / kWarpSize]);
      });
    }
    if (p.visible.on_edge(queries, keys)) {
      const int query = queries.begin + Tile::row(0), key = keys.begin + Tile::column(0);
      scores.for_each([&](float& score, int i, int j) {
        const Range seen = p.visible.keys_seen_by(query + Tile::row_step(i));
        score = hide_unless(Tile::column_step(j) < seen.end - key, score);
      });
    }
  }
};

}  // namespace attnhead::cuda

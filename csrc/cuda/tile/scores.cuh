// From Q K^T to logits. Forward and backward share this, so both get the same bits: each step is
// rounded by itself, and never fused into the next.
#pragma once

#include "common/head.h"
#include "cuda/tile/mask.cuh"

namespace attnhead::cuda {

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

  // `difference` is a logit minus its row's shift.
  __device__ static float exp(float difference) {
    return ptx::exp2(General ? difference * kLog2E : difference);
  }

  // The tile starts at the first of `queries` and at `key`, and may hang over the ends. With a soft
  // cap, calls `with_tanh` while the tile holds each score's tanh.
  template <typename Tile, typename Stages, typename WithTanh>
  __device__ __forceinline__ static void apply(Tile& scores, Stages& stages, const Problem& p,
                                               const Head<float>& head, Range queries, int key,
                                               WithTanh with_tanh) {
    const Range keys{key, key + Tile::kColumns};
    if constexpr (General) {
      float factor = p.scale;
      if (p.softcap != 0) {
        const float inner = factor / float(p.softcap);
        scores.for_each([=](float& score, int, int) { score = tanhf(__fmul_rn(score, inner)); });
        with_tanh();
        factor = p.softcap;
      }
      multiply(scores, factor);
      if (p.slopes.present()) add_alibi(scores, head, queries.begin, key);
      if (head.summary.changes(queries, keys)) {
        const unsigned warp = ptx::fresh_thread_index() / kWarpSize;
        const Matrix mask = head.mask.block({queries.begin + Tile::warp_row(warp), head.q.rows},
                                            {key + Tile::warp_column(warp), head.k.rows});
        with_mask_type<T>(p.mask.dtype, [&](auto type) {
          mask_tile<decltype(type)>(scores, mask, stages[warp]);
        });
      }
    } else {
      multiply(scores, float(p.scale) * kLog2E);
    }
    hide_unseen(scores, head.visible, queries, keys);
  }

  template <typename Tile, typename Stages>
  __device__ __forceinline__ static void apply(Tile& scores, Stages& stages, const Problem& p,
                                               const Head<float>& head, Range queries, int key) {
    apply(scores, stages, p, head, queries, key, [] {});
  }

 private:
  template <typename Tile>
  __device__ __forceinline__ static void multiply(Tile& scores, float factor) {
    scores.for_each([=](float& score, int, int) { score = __fmul_rn(score, factor); });
  }

  template <typename Tile>
  __device__ __forceinline__ static void add_alibi(Tile& scores, const Head<float>& head, int query,
                                                   int key) {
    const float slope = head.slope;
    const auto corner = Tile::fresh_corner();
    const float first = key + corner.column - (head.visible.position + query + corner.row);
    scores.for_each([=](float& score, int i, int j) {
      const float distance = first + (Tile::column_step(j) - Tile::row_step(i));
      score = __fadd_rn(score, alibi_bias(slope, distance));
    });
  }

  template <typename Tile>
  __device__ __forceinline__ static void hide_unseen(Tile& scores, const Visible& visible,
                                                     Range queries, Range keys) {
    if (!visible.on_edge(queries, keys)) return;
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
};

}  // namespace attnhead::cuda

// What the backward kernels do between their products. With P the pattern and
// delta = rowsum(dO * O) - dlse, the logits' gradient is P * (dO V^T - delta).
#pragma once

#include "cuda/fused/gradient_sums.cuh"
#include "cuda/fused/variant.cuh"
#include "cuda/tile/dropout.cuh"

namespace attnhead::cuda {

// Where one head's backward pass reads and adds.
struct HeadGradients {
  Matrix grad_out, grad_mask;
  const RowTerms* terms;  // of the sequence's queries
  GradientSums grad_q;

  __device__ HeadGradients(const AttentionBackwardParams& p, const Sequence& sequence, int head,
                           int q_copy)
      : grad_out(sequence.per_query(p.grad_out, head)),
        grad_mask(p.grad_mask.matrix(sequence.batch, head)),
        terms(reinterpret_cast<RowTerms*>(sequence.per_query(p.workspace.row_terms, head).data)),
        grad_q(p.workspace.q_sums, p.q.heads, sequence.queries_of(head), q_copy) {}
};

struct BackwardHead : Head<float> {
  HeadGradients backward;
};

// Past the last query, the terms are zero.
__device__ __forceinline__ void start_terms_load(RowTerms& shared, const BackwardHead& head,
                                                 int query) {
  ptx::copy_async(ptx::shared_address(&shared), head.backward.terms + query, query < head.q.rows);
}

template <typename Tile>
__device__ __forceinline__ void add_to_grad_mask(Tile& grad, const BackwardHead& head, int query,
                                                 int key) {
  const auto corner = Tile::fresh_corner();
  const Matrix own = head.backward.grad_mask.block({query + corner.row, head.q.rows},
                                                   {key + corner.column, head.k.keys()});
  grad.for_each([&](float value, int i, int j) {
    const int row = Tile::row_step(i), column = Tile::column_step(j);
    if (row < own.rows && column < own.columns) ptx::add_to(&own.at<float>(row, column), value);
  });
}

// Applies curves, and keeps the product of their derivatives in a shared tile, for want of
// registers. `before_use` is called before anything is written there.
template <typename Shared, typename BeforeUse>
struct SharedDerivatives {
  using T = typename Shared::Element;

  Shared& tile;
  BeforeUse before_use;
  bool is_filled = false;

  template <typename Scores, typename Curve>
  __device__ __forceinline__ void apply(Scores& scores, Curve curve) {
    if (!is_filled) before_use();
    scores.for_each_pair(tile, [&](float& first, float& second, Pair<T>& pair) {
      float values[] = {first, second}, own[2];
      curve(CurveMath{}, values, own);
      first = values[0], second = values[1];
      if (is_filled) own[0] *= widen_half<T>(pair, 0), own[1] *= widen_half<T>(pair, 1);
      pair = ptx::pack_pair<T>(own[0], own[1]);
    });
    is_filled = true;
  }
};

// For the tile of scores that starts at `query` and `key`.
template <typename V, typename Scores>
struct ScoreGradients {
  using T = typename V::Element;

  const AttentionBackwardParams& p;
  const BackwardHead& head;
  const RowTerms* terms;  // of the tile's queries
  const int query, key;
  KeptWeights<Scores> kept = {};

  // Q K^T becomes P, and `dropped` gets P after dropout. The derivatives of any curves wait in
  // `grad_scores`, and `before_use` is called before they are put there.
  template <typename Stages, typename Shared, typename BeforeUse>
  __device__ __forceinline__ void to_pattern(Scores& scores, Stages& stages, Shared& dropped,
                                             Shared& grad_scores, BeforeUse before_use) {
    V::Score::apply(scores, stages, p, head, {query, query + Scores::kRows}, key,
                    SharedDerivatives<Shared, BeforeUse>{grad_scores, before_use});
    scores.for_each([&](float& score, int i, int) {
      // A bias can make a padding row's scores so large that their weight would be inf * 0.
      const float shift = V::kGeneral && row(i).normalizer == 0 ? INFINITY : row(i).shift;
      score = V::Score::exp(score - shift) * row(i).normalizer;
    });
    if constexpr (V::kGeneral) kept = {p, head.dropout, query, key};
    Scores copy = scores;
    if constexpr (V::kGeneral) kept.drop(p, copy);
    copy.round_into(dropped);
  }

  // dO V^T becomes dS, which `grad_scores` gets.
  template <typename Shared>
  __device__ __forceinline__ void to_gradient(Scores& grad, const Scores& pattern,
                                              Shared& grad_scores) const {
    if constexpr (V::kGeneral) kept.drop(p, grad);
    grad.for_each([&](float& value, int i, int j) {
      value = logit_gradient(pattern.values[i][j], value, row(i).delta);
    });
    if (V::kGeneral && p.grad_mask.present()) add_to_grad_mask(grad, head, query, key);
    if (V::kGeneral && TransformSteps(p).has_curve) {
      grad.for_each_pair(grad_scores, [](float& first, float& second, Pair<T> pair) {
        first *= widen_half<T>(pair, 0), second *= widen_half<T>(pair, 1);
      });
    }
    grad.round_into(grad_scores);
  }

  __device__ const RowTerms& row(int i) const {
    return (terms + Scores::row(0))[Scores::row_step(i)];
  }
};

}  // namespace attnhead::cuda

// The bindings of attention on the staged CUDA kernels, one block of queries at a time.
#pragma once

#include "bindings/attention_calls.h"
#include "bindings/stage_calls.h"
#include "cuda/backend.h"

namespace attnhead::bindings {

inline Argument read_live(Call& call, Named source, Tensor& live, int queries, int keys) {
  const Argument argument = call.required(source, live).require_dtype({DType::kUInt8});
  return argument.broadcast_to(live.heads, ceil_div(queries, kLiveCell), ceil_div(keys, kLiveCell));
}

inline void live_product(const cuda::Backend& backend, Handle left, Handle right, Handle out,
                         Handle live, double scale, bool accumulate, LiveCells live_cells) {
  Call call;
  ProductParams p{};
  p.scale = scale, p.accumulate = accumulate, p.live_cells = live_cells;
  read_product(call, p, left, right, out);
  Matrix mapped = live_cells == LiveCells::kOfOut ? p.out : p.left;
  if (live_cells == LiveCells::kOfLeftTransposed) mapped = mapped.transposed();
  read_live(call, {"live", live}, p.live, mapped.rows, mapped.columns)
      .require_heads_dividing(p.heads);
  if (!is_empty(p.out)) call.launch(backend, p);
}

// `block` is a QueryBlock of attnhead_ext/kernels.
template <typename Params>
struct BlockCall : ProblemCall<cuda::Backend, Params> {
  using ProblemCall<cuda::Backend, Params>::p;
  const Range queries;

  BlockCall(const cuda::Backend& backend, Fields block)
      : ProblemCall<cuda::Backend, Params>(backend, block["problem"].value),
        queries{block["first_query"].value.cast<int>(), block["end_query"].value.cast<int>()} {
    require_dense_and_even(p);
    const Handle summary = block["mask_summary"].value;
    const DLTensor cells = summary.is_none() ? DLTensor{} : describe(summary);
    this->use_summary(summary.is_none() ? nullptr : &cells);
    p.first_query = queries.begin;
    const Argument live = read_live(*this, block["live"], p.live, queries.size(), p.k.rows);
    live.require_heads_dividing(p.q.heads);
    const bool inside = 0 <= queries.begin && !queries.empty() && queries.end <= p.q.rows;
    live.require(inside && !p.query_spans.present(), "be of some queries of an unpacked call");
  }

  void read_scores(Handle scores) {
    this->required({"scores", scores}, p.scores)
        .require_shape(p.q.heads, queries.size(), p.k.rows)
        .require_dtype({arithmetic_dtype(p.q.dtype)});
  }

  void optional_like_scores(Named source, Tensor& tensor) {
    this->optional(source, tensor)
        .require_shape(p.scores.heads, p.scores.rows, p.scores.columns)
        .require_dtype({p.scores.dtype});
  }
};

inline void find_live_cells(const cuda::Backend& backend, Handle block) {
  const BlockCall<BlockParams> call(backend, Fields(block));
  if (!is_empty(call.p.live)) call.launch();
}

inline void block_statistics(const cuda::Backend& backend, Handle block, Handle scores,
                             Handle pattern, Handle per_query) {
  BlockCall<BlockStatisticsParams> call(backend, Fields(block));
  call.read_scores(scores);
  call.optional_like_scores({"pattern", pattern}, call.p.pattern);
  read_statistics(call, call.p, call.p.q, Fields(per_query));
  call.launch();
}

inline void block_weights(const cuda::Backend& backend, Handle block, Handle scores, Handle pattern,
                          Handle lse) {
  BlockCall<BlockWeightsParams> call(backend, Fields(block));
  BlockWeightsParams& p = call.p;
  call.read_scores(scores);
  call.like({"pattern", pattern}, p.pattern, p.scores, p.q.dtype);
  call.per_row({"lse", lse}, p.lse, p.scores);
  call.launch();
}

inline void block_gradients(const cuda::Backend& backend, Handle block, Handle scores,
                            Handle pattern, Handle gradients) {
  BlockCall<BlockGradientsParams> call(backend, Fields(block));
  BlockGradientsParams& p = call.p;
  const Fields grads(gradients);
  call.read_scores(scores);
  call.like({"pattern", pattern}, p.pattern, p.scores, p.q.dtype);
  call.like(grads["grad_pattern"], p.grad_pattern, p.scores, p.scores.dtype);
  call.per_row(grads["grad_lse"], p.grad_lse, p.scores);
  call.like(grads["grad_scores"], p.grad_scores, p.scores, p.q.dtype);
  call.optional_like_scores(grads["grad_logits"], p.grad_logits);
  call.launch();
}

}  // namespace attnhead::bindings

// The bindings of attention on the staged CUDA kernels, one block of queries at a time.
#pragma once

#include "bindings/attention_calls.h"
#include "bindings/stage_calls.h"
#include "cuda/backend.h"

namespace attnhead::bindings {

inline Argument read_live(Call& call, Handle handle, Tensor& live, int queries, int keys) {
  const Argument argument = call.required("live", handle, live).require_dtype({DType::kUInt8});
  return argument.broadcast_to(live.heads, ceil_div(queries, kLiveCell), ceil_div(keys, kLiveCell));
}

// `tensors` is (left, right, out, live).
inline void live_product(const cuda::Backend& backend, const pybind11::tuple& tensors, double scale,
                         bool accumulate, LiveCells live_cells) {
  Call call;
  ProductParams p{};
  read_product(call, p, tensors, scale, accumulate);
  p.live_cells = live_cells;
  Matrix mapped = live_cells == LiveCells::kOfOut ? p.out : p.left;
  if (live_cells == LiveCells::kOfLeftTransposed) mapped = mapped.transposed();
  read_live(call, tensors[3], p.live, mapped.rows, mapped.columns).require_heads_dividing(p.heads);
  if (!is_empty(p.out)) call.launch(backend, p);
}

// `tensors` starts with the map of live cells.
inline void read_block(Call& call, BlockParams& p, const pybind11::tuple& problem, Range queries,
                       const pybind11::tuple& tensors) {
  read_problem(call, p, problem);
  p.first_query = queries.begin;
  const Argument live = read_live(call, tensors[0], p.live, queries.size(), p.k.rows);
  live.require_heads_dividing(p.q.heads);
  const bool inside = 0 <= queries.begin && !queries.empty() && queries.end <= p.q.rows;
  live.require(inside && !p.query_spans.present(), "be of some queries of an unpacked call");
}

inline void find_live_cells(const cuda::Backend& backend, const pybind11::tuple& problem, int begin,
                            int end, const pybind11::tuple& tensors) {
  Call call;
  BlockParams p{};
  read_block(call, p, problem, {begin, end}, tensors);
  if (!is_empty(p.live)) call.launch(backend, p);
}

// `tensors` starts with (live, scores).
inline void read_scores(Call& call, BlockWeightsParams& p, const pybind11::tuple& problem,
                        Range queries, const pybind11::tuple& tensors) {
  read_block(call, p, problem, queries, tensors);
  call.required("scores", tensors[1], p.scores)
      .require_shape(p.q.heads, queries.size(), p.k.rows)
      .require_dtype({arithmetic_dtype(p.q.dtype)});
}

// `tensors` is (live, scores, pattern).
inline void block_statistics(const cuda::Backend& backend, const pybind11::tuple& problem,
                             int begin, int end, const pybind11::tuple& tensors,
                             const pybind11::tuple& statistics) {
  Call call;
  BlockStatisticsParams p{};
  read_scores(call, p, problem, {begin, end}, tensors);
  call.optional("pattern", tensors[2], p.pattern)
      .require_shape(p.scores.heads, p.scores.rows, p.scores.columns)
      .require_dtype({p.scores.dtype});
  read_statistics(call, p, p, statistics);
  call.launch(backend, p);
}

// `tensors` starts with (live, scores, pattern, lse).
inline void read_weights(Call& call, BlockWeightsParams& p, const pybind11::tuple& problem,
                         Range queries, const pybind11::tuple& tensors) {
  read_scores(call, p, problem, queries, tensors);
  call.like("pattern", tensors[2], p.pattern, p.scores, p.q.dtype);
  call.per_row("lse", tensors[3], p.lse, p.scores);
}

inline void block_weights(const cuda::Backend& backend, const pybind11::tuple& problem, int begin,
                          int end, const pybind11::tuple& tensors) {
  Call call;
  BlockWeightsParams p{};
  read_weights(call, p, problem, {begin, end}, tensors);
  call.launch(backend, p);
}

// `tensors` ends with (grad_pattern, grad_lse, grad_scores, grad_logits).
inline void block_gradients(const cuda::Backend& backend, const pybind11::tuple& problem, int begin,
                            int end, const pybind11::tuple& tensors) {
  Call call;
  BlockGradientsParams p{};
  read_weights(call, p, problem, {begin, end}, tensors);
  call.like("grad_pattern", tensors[4], p.grad_pattern, p.scores, p.scores.dtype);
  call.per_row("grad_lse", tensors[5], p.grad_lse, p.scores);
  call.like("grad_scores", tensors[6], p.grad_scores, p.scores, p.q.dtype);
  call.optional("grad_logits", tensors[7], p.grad_logits)
      .require_shape(p.scores.heads, p.scores.rows, p.scores.columns)
      .require_dtype({p.scores.dtype});
  call.launch(backend, p);
}

}  // namespace attnhead::bindings

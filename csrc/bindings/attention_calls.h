// The bindings of the fused kernels.
#pragma once

#include "bindings/problem.h"
#include "common/mask_summary.h"

namespace attnhead::bindings {

// `tensors` is (mask, summary).
template <typename Backend>
void summarize_mask(const Backend& backend, const pybind11::tuple& tensors) {
  Call call;
  MaskSummaryParams p{};
  call.required("mask", tensors[0], p.mask)
      .require_dtype(
          {DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  call.required("summary", tensors[1], p.summary)
      .require_shape(p.mask.heads, ceil_div(p.mask.rows, kCellQueries),
                     ceil_div(p.mask.columns, kCellKeys))
      .require_dtype({DType::kUInt8});
  if (!is_empty(p.summary)) call.launch(backend, p);
}

// `results` starts with (out, lse, row_state, tile_counter).
inline void read_attention(Call& call, AttentionParams& p, const pybind11::tuple& problem,
                           const pybind11::tuple& results) {
  read_problem(call, p, problem);
  call.required("out", results[0], p.out)
      .require_shape(p.q.heads, p.q.rows, p.v.columns)
      .require_dtype({p.q.dtype});
  call.per_row("lse", results[1], p.lse, p.q);
  call.optional("row_state", results[2], p.row_state)
      .require_shape(p.q.heads, p.q.rows, clamp(p.row_state.columns, 2, 2 + p.v.columns))
      .require_dtype({arithmetic_dtype(p.q.dtype)});
  call.optional("tile_counter", results[3], p.tile_counter, Dims::kNone)
      .require_dtype({DType::kInt32});
}

template <typename Backend, typename Params = AttentionParams>
void attention(const Backend& backend, const pybind11::tuple& problem,
               const pybind11::tuple& results) {
  Call call;
  Params p{};
  read_attention(call, p, problem, results);
  call.launch(backend, p);
}

// `results` ends with the partials.
template <typename Backend>
void decode(const Backend& backend, const pybind11::tuple& problem,
            const pybind11::tuple& results) {
  Call call;
  DecodeParams p{};
  read_attention(call, p, problem, results);
  const Argument partials = call.optional("partials", results[4], p.partials);
  p.splits = p.partials.present() ? p.partials.rows / p.q.rows : 1;
  partials.require_shape(p.q.heads, p.q.rows * p.splits, p.v.columns + 2)
      .require_dtype({arithmetic_dtype(p.q.dtype)});
  const bool fits = 0 < p.splits && p.splits <= 1024 && int64_t{p.q.heads} * p.q.rows <= kMaxLength;
  partials.require(fits && !p.seeds.present() && !p.query_spans.present(),
                   "have 1 to 1024 splits of a few queries, without dropout or packing");
  call.launch(backend, p);
}

// `tensors` starts with the fields of Statistics.
inline void read_statistics(Call& call, Statistics& p, const Problem& problem,
                            const pybind11::tuple& tensors) {
  const auto per_query = [&](const char* name, int field, Tensor& tensor, DType dtype) {
    return call.optional(name, tensors[field], tensor, Dims::kHeadsAndRows)
        .require_shape(problem.q.heads, problem.q.rows)
        .require_dtype({dtype});
  };
  const DType arithmetic = arithmetic_dtype(problem.q.dtype);
  per_query("targets", 0, p.targets, DType::kInt64);
  per_query("counted", 1, p.counted, DType::kBool);
  per_query("entropy", 2, p.entropy, arithmetic);
  per_query("max_logit", 3, p.max_logit, arithmetic);
  per_query("target_mass", 4, p.target_mass, arithmetic);
  per_query("argmax", 5, p.argmax, DType::kInt64);
}

template <typename Backend>
void statistics(const Backend& backend, const pybind11::tuple& problem,
                const pybind11::tuple& tensors, int shares) {
  Call call;
  StatisticsParams p{};
  read_problem(call, p, problem);
  read_statistics(call, p, p, tensors);
  p.shares = shares;
  call.optional("key_mass", tensors[6], p.key_mass)
      .require_shape(p.q.heads, shares, p.k.rows)
      .require_dtype({arithmetic_dtype(p.q.dtype)})
      .require(0 < shares && shares <= 1024, "have 1 to 1024 shares");
  call.launch(backend, p);
}

// `gradients` is (grad_out, grad_lse, grad_q, grad_k, grad_v, grad_mask, workspace).
template <typename Backend, typename Params = AttentionBackwardParams>
void attention_backward(const Backend& backend, const pybind11::tuple& problem,
                        const pybind11::tuple& results, const pybind11::tuple& gradients) {
  Call call;
  Params p{};
  read_attention(call, p, problem, results);
  if (p.row_state.columns != 2) throw std::invalid_argument("row_state must have 2 columns");
  const DType dtype = Backend::gradient_dtype(p.q.dtype);
  call.like("grad_out", gradients[0], p.grad_out, p.out, p.q.dtype);
  call.per_row("grad_lse", gradients[1], p.grad_lse, p.q);
  call.like("grad_q", gradients[2], p.grad_q, p.q, dtype);
  call.like("grad_k", gradients[3], p.grad_k, p.k, dtype);
  call.like("grad_v", gradients[4], p.grad_v, p.v, dtype);
  call.optional("grad_mask", gradients[5], p.grad_mask)
      .broadcast_to(p.q.heads, p.q.rows, p.k.rows)
      .require_dtype({arithmetic_dtype(p.q.dtype)});
  call.optional("workspace", gradients[6], p.workspace);
  call.launch(backend, p);
}

}  // namespace attnhead::bindings

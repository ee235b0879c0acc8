#include "bindings/problem.h"

#include <algorithm>

#include "common/mask_summary.h"

namespace attnhead::bindings {
namespace {

void read_inputs(Call& call, Problem& p, const pybind11::tuple& fields) {
  const Argument q = call.input("q", fields[0], p.q);
  const Argument k = call.required("k", fields[1], p.k), v = call.required("v", fields[2], p.v);
  for (const Argument& argument : {q, k, v}) {
    argument.require_dtype({p.q.dtype});
    argument.require(argument.tensor.columns <= kMaxHeadDim, "have a dim of at most 1024");
  }
  q.require(p.q.heads > 0 && p.q.rows > 0, "have a query");
  k.require_heads_dividing(p.q.heads);
  k.require_shape(p.k.heads, p.k.rows, p.q.columns);
  v.require_shape(p.k.heads, p.k.rows, p.v.columns);
}

void read_option_tensors(Call& call, Problem& p, const pybind11::tuple& fields) {
  const int heads = p.q.heads;
  const auto per_head = [&](const char* name, int field, Tensor& tensor, DType dtype) {
    call.optional(name, fields[field], tensor, Dims::kHeads)
        .require_shape(heads)
        .require_dtype({dtype});
  };
  const auto integers = [&](const char* name, int field, Tensor& tensor, Dims dims) {
    return call.optional(name, fields[field], tensor, dims)
        .require_dtype({DType::kInt32, DType::kInt64});
  };
  call.mask(fields[3], p.mask, p.q, p.k.rows);
  per_head("sinks", 4, p.sinks, arithmetic_dtype(p.q.dtype));
  per_head("slopes", 5, p.slopes, arithmetic_dtype(p.q.dtype));
  integers("windows", 6, p.windows, Dims::kHeadsAndRows).require_shape(heads, 2);
  integers("kv_lengths", 7, p.kv_lengths, Dims::kNone);
  for (const Argument& spans : {integers("query_spans", 8, p.query_spans, Dims::kRows),
                                integers("key_spans", 9, p.key_spans, Dims::kRows)}) {
    if (!spans.tensor.present()) continue;
    spans.require_shape(1, 2);
    spans.require(spans.batch_dims() == 1 && spans.batch_size(0) <= kMaxLength && !p.mask.present(),
                  "be of at most 2^29 sequences, with no mask");
  }
  per_head("seeds", 10, p.seeds, DType::kInt64);
  call.optional("mask_summary", fields[11], p.mask_summary)
      .broadcast_to(heads, ceil_div(p.q.rows, kCellQueries), ceil_div(p.k.rows, kCellKeys))
      .require_dtype({DType::kUInt8})
      .require(p.mask_summary.present() == p.mask.present(), "come with the mask");
}

}  // namespace

void read_problem(Call& call, Problem& p, const pybind11::tuple& fields) {
  read_inputs(call, p, fields);
  read_option_tensors(call, p, fields);
  p.scale = fields[12].cast<double>();
  p.softcap = fields[13].cast<double>();
  p.dropout_rate = std::clamp(fields[14].cast<double>(), 0.0, 1.0) * 0x1p32;
  p.causal = fields[15].cast<bool>();
  p.from_start = fields[16].cast<bool>();
  p.left = fields[17].cast<int>();
  p.right = fields[18].cast<int>();
  p.keep_first = fields[19].cast<int>();
}

}  // namespace attnhead::bindings

#include "bindings/problem.h"

#include <algorithm>

namespace attnhead::bindings {
namespace {

void read_inputs(Call& call, Problem& p, Fields fields) {
  const Argument q = call.input(fields["q"], p.q);
  const Argument k = call.required(fields["k"], p.k), v = call.required(fields["v"], p.v);
  for (const Argument& argument : {q, k, v}) {
    argument.require_dtype({p.q.dtype});
    argument.require(argument.tensor.columns <= kMaxHeadDim, "have a dim of at most 1024");
  }
  q.require(p.q.heads > 0 && p.q.rows > 0, "have a query");
  k.require_heads_dividing(p.q.heads);
  k.require_shape(p.k.heads, p.k.rows, p.q.columns);
  v.require_shape(p.k.heads, p.k.rows, p.v.columns);
}

void read_option_tensors(Call& call, Problem& p, Fields fields) {
  const int heads = p.q.heads;
  const auto per_head = [&](const char* name, Tensor& tensor, DType dtype) {
    call.optional(fields[name], tensor, Dims::kHeads).require_shape(heads).require_dtype({dtype});
  };
  const auto integers = [&](const char* name, Tensor& tensor, Dims dims) {
    return call.optional(fields[name], tensor, dims).require_dtype({DType::kInt32, DType::kInt64});
  };
  call.mask(fields["mask"], p.mask, p.q, p.k.rows);
  per_head("sinks", p.sinks, arithmetic_dtype(p.q.dtype));
  per_head("slopes", p.slopes, arithmetic_dtype(p.q.dtype));
  integers("windows", p.windows, Dims::kHeadsAndRows).require_shape(heads, 2);
  integers("kv_lengths", p.kv_lengths, Dims::kNone);
  for (const Argument& spans : {integers("query_spans", p.query_spans, Dims::kRows),
                                integers("key_spans", p.key_spans, Dims::kRows)}) {
    if (!spans.tensor.present()) continue;
    spans.require_shape(1, 2);
    spans.require(spans.batch_dims() == 1 && spans.batch_size(0) <= kMaxLength && !p.mask.present(),
                  "be of at most 2^29 sequences, with no mask");
  }
  per_head("seeds", p.seeds, DType::kInt64);
}

}  // namespace

void read_problem(Call& call, Problem& p, Fields problem, const Summary& summary) {
  read_inputs(call, p, problem);
  read_option_tensors(call, p, problem);
  call.add("mask_summary", summary.cells(), p.mask_summary)
      .broadcast_to(p.q.heads, ceil_div(p.q.rows, kCellQueries), ceil_div(p.k.rows, kCellKeys))
      .require_dtype({DType::kUInt8})
      .require(p.mask_summary.present() == p.mask.present(), "come with the mask");
  p.for_each_number([&](const char* name, auto& number) {
    number = problem[name].value.cast<std::decay_t<decltype(number)>>();
  });
  p.dropout_rate = std::clamp(problem["dropout_p"].value.cast<double>(), 0.0, 1.0) * 0x1p32;
}

}  // namespace attnhead::bindings

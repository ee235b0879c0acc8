#include "bindings/problem.h"

#include <algorithm>

#include "bindings/pages.h"
#include "common/groups.h"

namespace attnhead::bindings {
namespace {

KvArguments read_dense(Call& call, Problem& p, Fields fields) {
  const Argument k = call.required(fields["k"], p.k).require_dtype({p.q.dtype});
  const Argument v = call.required(fields["v"], p.v).require_dtype({p.q.dtype});
  call.optional(fields["kv_lengths"], p.kv_lengths, Dims::kNone)
      .require_dtype({DType::kInt32, DType::kInt64});
  if (!fields["k_scales"].value.is_none() || !fields["v_scales"].value.is_none()) {
    throw std::invalid_argument("k_scales and v_scales must come with a page_table");
  }
  return {k, v};
}

void read_groups(Problem& p, const Argument& q, const Argument& k) {
  const int heads = p.q.heads, kv_heads = p.k.heads;
  if (p.group_ends == 0) {
    k.require_heads_dividing(heads);
    p.largest_group = heads / kv_heads;
    return;
  }
  q.require(heads <= kMaxUnevenHeads && p.group_ends >> (heads - 1) == 0 &&
                count_bits(p.group_ends) == kv_heads - 1,
            "have at most 64 heads, which group_ends deals out to all of k's");
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    p.largest_group = larger(p.largest_group, group_of(p, kv_head).size());
  }
}

void require_fitting_inputs(Problem& p, const Argument& q, const Argument& k, const Argument& v) {
  q.require(p.q.heads > 0 && p.q.rows > 0, "have a query");
  for (const Argument* argument : {&q, &k, &v}) {
    argument->require(argument->tensor.columns <= kMaxHeadDim, "have a dim of at most 1024");
  }
  read_groups(p, q, k);
  k.require(p.k.columns == p.q.columns, "have q's dim");
  v.require(p.v.heads == p.k.heads && p.v.rows == p.k.rows, "have k's heads and keys");
}

// Over pages, a mask may end before the keys that the table covers. Later ones then do not exist.
Argument fit_dense_mask(Problem& p, const Argument& mask) {
  p.has_key_mask = p.mask.dtype == DType::kBool && p.mask.rows == 1;
  if (p.is_paged() && p.mask.columns > 1) p.k.rows = p.v.rows = smaller(p.k.rows, p.mask.columns);
  return mask.broadcast_to(p.q.heads, p.q.rows, p.k.rows)
      .require_dtype({DType::kBool, p.q.dtype, DType::kFloat32});
}

Argument read_mask(Call& call, Problem& p, Fields fields) {
  const Named dense = fields["mask"], cells = fields["mask_cells"], bits = fields["mask_bits"];
  if (cells.value.is_none()) return fit_dense_mask(p, call.optional(dense, p.mask));
  const Argument mask = call.required(cells, p.mask);
  mask.broadcast_to(p.q.heads, ceil_div(p.q.rows, kCellQueries), ceil_div(p.k.rows, kCellKeys))
      .require_dtype({DType::kInt32})
      .require(dense.value.is_none(), "not come with a dense mask");
  const Tensor& x = p.mask_bits;
  call.required(bits, p.mask_bits)
      .require_dtype({DType::kInt32})
      .require(x.rows > 1 && x.columns == kCellQueries && x.column_stride == 4 &&
                   x.row_stride == 4 * kCellQueries,
               "have two or more contiguous rows of 64");
  return mask;
}

void read_option_tensors(Call& call, Problem& p, Fields fields) {
  const int heads = p.q.heads;
  const auto per_head = [&](const char* name, Tensor& tensor, DType dtype) {
    call.optional(fields[name], tensor, Dims::kHeads).require_shape(heads).require_dtype({dtype});
  };
  const auto integers = [&](const char* name, Tensor& tensor, Dims dims) {
    return call.optional(fields[name], tensor, dims).require_dtype({DType::kInt32, DType::kInt64});
  };
  per_head("sinks", p.sinks, arithmetic_dtype(p.q.dtype));
  per_head("slopes", p.slopes, arithmetic_dtype(p.q.dtype));
  integers("windows", p.windows, Dims::kHeadsAndRows).require_shape(heads, 2);
  for (const Argument& spans : {integers("query_spans", p.query_spans, Dims::kRows),
                                integers("key_spans", p.key_spans, Dims::kRows)}) {
    if (!spans.tensor.present()) continue;
    spans.require_shape(1, 2);
    spans.require(spans.batch_dims() == 1 && spans.batch_size(0) <= kMaxLength && !p.mask.present(),
                  "be of at most 2^29 sequences, with no mask");
    spans.require(!p.is_paged() || !p.key_spans.present(), "not be the keys' over pages");
  }
  integers("kv_starts", p.kv_starts, Dims::kNone)
      .require(!p.kv_starts.present() || (p.k.pages.table.rows <= 1 && !p.mask.present()),
               "come with no mask, and at most one page for each sequence");
  per_head("seeds", p.seeds, DType::kInt64);
}

}  // namespace

Inputs read_problem(Call& call, Problem& p, Fields problem) {
  p.for_each_number([&](const char* name, auto& number) {
    number = problem[name].value.cast<std::decay_t<decltype(number)>>();
  });
  p.dropout_rate = std::clamp(problem["dropout_p"].value.cast<double>(), 0.0, 1.0) * 0x1p32;
  const Argument q = call.input(problem["q"], p.q);
  const bool is_dense = problem["page_table"].value.is_none();
  const auto [k, v] = is_dense ? read_dense(call, p, problem) : read_pages(call, p, problem);
  require_fitting_inputs(p, q, k, v);
  const Argument mask = read_mask(call, p, problem);
  read_option_tensors(call, p, problem);
  return {q, k, v, mask};
}

Inputs read_ordinary(Call& call, Problem& p, const DLTensor& q, const DLTensor& k,
                     const DLTensor& v, const DLTensor* mask) {
  const Inputs inputs{call.add("q", &q, p.q), call.add("k", &k, p.k), call.add("v", &v, p.v),
                      call.add("mask", mask, p.mask)};
  require_fitting_inputs(p, inputs.q, inputs.k, inputs.v);
  fit_dense_mask(p, inputs.mask);
  p.left = p.right = -1;
  return inputs;
}

}  // namespace attnhead::bindings

// The bindings of the three stages.
#pragma once

#include <algorithm>

#include "bindings/call.h"

namespace attnhead::bindings {

inline void read_product(Call& call, ProductParams& p, Handle left_operand, Handle right_operand,
                         Handle result) {
  const Argument left = call.input({"left", left_operand}, p.left);
  const Argument right = call.required({"right", right_operand}, p.right);
  const Argument out = call.required({"out", result}, p.out);
  const DType dtype = p.left.dtype, arithmetic = arithmetic_dtype(dtype);
  right.require_dtype({dtype}).require_shape(p.right.heads, p.left.columns, p.out.columns);
  out.require_dtype({p.accumulate ? arithmetic : dtype, arithmetic});
  out.require_shape(p.out.heads, p.left.rows, p.right.columns);
  p.heads = std::max({p.left.heads, p.right.heads, p.out.heads});
  for (const Argument& argument : {left, right, out}) argument.require_heads_dividing(p.heads);
}

template <typename Backend>
void product(const Backend& backend, Handle left, Handle right, Handle out, double scale) {
  Call call;
  ProductParams p{};
  p.scale = scale;
  read_product(call, p, left, right, out);
  if (!is_empty(p.out)) call.launch(backend, p);
}

template <typename Backend>
void softmax(const Backend& backend, Handle scores, Handle mask, Handle pattern, bool causal) {
  Call call;
  SoftmaxParams p{};
  call.input({"scores", scores}, p.scores);
  const int queries = p.scores.rows, keys = p.scores.columns;
  call.mask({"mask", mask}, p.mask, p.scores, keys);
  call.like({"pattern", pattern}, p.pattern, p.scores, p.scores.dtype);
  p.visible = Visible::of(queries, keys, keys - queries, causal);
  if (!is_empty(p.pattern)) call.launch(backend, p);
}

template <typename Backend>
void softmax_backward(const Backend& backend, Handle pattern, Handle grad_pattern,
                      Handle grad_scores) {
  Call call;
  SoftmaxBackwardParams p{};
  call.input({"pattern", pattern}, p.pattern);
  call.like({"grad_pattern", grad_pattern}, p.grad_pattern, p.pattern, p.pattern.dtype);
  call.like({"grad_scores", grad_scores}, p.grad_scores, p.pattern, p.pattern.dtype);
  if (!is_empty(p.pattern)) call.launch(backend, p);
}

}  // namespace attnhead::bindings

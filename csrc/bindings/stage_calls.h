// The bindings of the three stages.
#pragma once

#include <algorithm>

#include "bindings/call.h"

namespace attnhead::bindings {

// `tensors` is (left, right, out).
inline void read_product(Call& call, ProductParams& p, const pybind11::tuple& tensors, double scale,
                         bool accumulate) {
  const Argument left = call.input("left", tensors[0], p.left);
  const Argument right = call.required("right", tensors[1], p.right);
  const Argument out = call.required("out", tensors[2], p.out);
  const DType dtype = p.left.dtype, arithmetic = arithmetic_dtype(dtype);
  right.require_dtype({dtype}).require_shape(p.right.heads, p.left.columns, p.out.columns);
  out.require_dtype({accumulate ? arithmetic : dtype, arithmetic});
  out.require_shape(p.out.heads, p.left.rows, p.right.columns);
  p.heads = std::max({p.left.heads, p.right.heads, p.out.heads});
  for (const Argument& argument : {left, right, out}) argument.require_heads_dividing(p.heads);
  p.scale = scale;
  p.accumulate = accumulate;
}

template <typename Backend>
void product(const Backend& backend, const pybind11::tuple& tensors, double scale) {
  Call call;
  ProductParams p{};
  read_product(call, p, tensors, scale, false);
  if (!is_empty(p.out)) call.launch(backend, p);
}

// `tensors` is (scores, mask, pattern).
template <typename Backend>
void softmax(const Backend& backend, const pybind11::tuple& tensors, bool causal) {
  Call call;
  SoftmaxParams p{};
  call.input("scores", tensors[0], p.scores);
  const int queries = p.scores.rows, keys = p.scores.columns;
  call.mask(tensors[1], p.mask, p.scores, keys);
  call.like("pattern", tensors[2], p.pattern, p.scores, p.scores.dtype);
  p.visible = Visible::of(queries, keys, keys - queries, causal);
  if (!is_empty(p.pattern)) call.launch(backend, p);
}

// `tensors` is (pattern, grad_pattern, grad_scores).
template <typename Backend>
void softmax_backward(const Backend& backend, const pybind11::tuple& tensors) {
  Call call;
  SoftmaxBackwardParams p{};
  call.input("pattern", tensors[0], p.pattern);
  call.like("grad_pattern", tensors[1], p.grad_pattern, p.pattern, p.pattern.dtype);
  call.like("grad_scores", tensors[2], p.grad_scores, p.pattern, p.pattern.dtype);
  if (!is_empty(p.pattern)) call.launch(backend, p);
}

}  // namespace attnhead::bindings

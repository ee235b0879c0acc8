// One function for each kernel: capsules in, a checked parameter struct out to the back end.
// Python passes `diagonal` as common/visible.h means it, and allocates every output.
#pragma once

#include <algorithm>

#include "bindings/batches.h"
#include "common/params.h"

namespace attnhead::bindings {

using Capsule = pybind11::handle;

// Whether `device` is where the back end's kernels run. Defined beside each back end's binding.
template <typename Backend>
bool runs_on(const Backend& backend, DLDevice device);

template <typename Backend, typename Params>
void launch(const Backend& backend, const Params& params, const Tensor& written,
            std::vector<const Argument*> arguments) {
  const auto absent = [](const Argument* argument) { return !argument->tensor.present(); };
  arguments.erase(std::remove_if(arguments.begin(), arguments.end(), absent), arguments.end());
  for (const Argument* argument : arguments) {
    argument->require(runs_on(backend, argument->device), "be on the back end's device");
  }
  if (written.heads == 0 || written.rows == 0 || written.columns == 0) return;
  const pybind11::gil_scoped_release unlocked;
  for_each_batch_slice(arguments, [&] { backend.run(params); });
}

inline DType input_dtype(const Argument& argument) {
  argument.require_dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  return argument.tensor.dtype;
}

inline void require_like(const Argument& argument, const Tensor& shape,
                         std::initializer_list<DType> dtypes) {
  argument.require_shape(shape.heads, shape.rows, shape.columns);
  argument.require_dtype(dtypes);
}

// Checks the mask, if there is one.
inline Visible visibility(const Argument& mask, const Tensor& per_query, int keys, int diagonal) {
  if (mask.tensor.present()) {
    mask.require_shape(per_query.heads, per_query.rows, keys);
    mask.require_dtype({DType::kBool, per_query.dtype, DType::kFloat32});
  }
  return {per_query.rows, keys, clamp(diagonal, -per_query.rows, keys)};
}

template <typename Backend>
void product(const Backend& backend, Capsule left_in, Capsule right_in, Capsule out_in,
             double scale, bool accumulate) {
  ProductParams p{};
  const Argument left("left", left_in, p.left), right("right", right_in, p.right),
      out("out", out_in, p.out);
  const DType dtype = input_dtype(left), arithmetic = arithmetic_dtype(dtype);
  right.require_dtype({dtype});
  right.require_shape(p.right.heads, p.left.columns, p.out.columns);
  out.require_dtype({accumulate ? arithmetic : dtype, arithmetic});
  out.require_shape(p.out.heads, p.left.rows, p.right.columns);
  p.heads = std::max({p.left.heads, p.right.heads, p.out.heads});
  for (const Argument* argument : {&left, &right, &out}) argument->require_heads_dividing(p.heads);
  p.scale = scale;
  p.accumulate = accumulate;
  launch(backend, p, p.out, {&left, &right, &out});
}

template <typename Backend>
void softmax(const Backend& backend, Capsule scores_in, Capsule mask_in, Capsule pattern_in,
             int diagonal) {
  SoftmaxParams p{};
  const Argument scores("scores", scores_in, p.scores), mask("mask", mask_in, p.mask),
      pattern("pattern", pattern_in, p.pattern);
  const DType dtype = input_dtype(pattern);
  require_like(scores, p.pattern, {dtype, arithmetic_dtype(dtype)});
  p.visible = visibility(mask, p.pattern, p.pattern.columns, diagonal);
  launch(backend, p, p.pattern, {&scores, &mask, &pattern});
}

template <typename Backend>
void softmax_backward(const Backend& backend, Capsule pattern_in, Capsule grad_pattern_in,
                      Capsule grad_scores_in) {
  SoftmaxBackwardParams p{};
  const Argument pattern("pattern", pattern_in, p.pattern),
      grad_pattern("grad_pattern", grad_pattern_in, p.grad_pattern),
      grad_scores("grad_scores", grad_scores_in, p.grad_scores);
  const DType dtype = input_dtype(pattern);
  require_like(grad_pattern, p.pattern, {dtype, arithmetic_dtype(dtype)});
  require_like(grad_scores, p.pattern, {dtype});
  launch(backend, p, p.grad_scores, {&pattern, &grad_pattern, &grad_scores});
}

// What forward and backward share: (q, k, v, mask, out, row_state).
struct AttentionArguments {
  AttentionArguments(AttentionParams& p, const pybind11::tuple& capsules, double scale,
                     int diagonal)
      : q("q", capsules[0], p.q),
        k("k", capsules[1], p.k),
        v("v", capsules[2], p.v),
        mask("mask", capsules[3], p.mask),
        out("out", capsules[4], p.out),
        row_state("row_state", capsules[5], p.row_state) {
    const DType dtype = input_dtype(q);
    for (const Argument* argument : {&q, &k, &v, &out}) {
      argument->require_dtype({dtype});
      argument->require(argument->tensor.columns <= kMaxHeadDim, "have a dim of at most 1024");
    }
    q.require(p.q.heads > 0, "have a head");
    k.require_heads_dividing(p.q.heads);
    k.require_shape(p.k.heads, p.k.rows, p.q.columns);
    v.require_shape(p.k.heads, p.k.rows, p.v.columns);
    out.require_shape(p.q.heads, p.q.rows, p.v.columns);
    row_state.require_shape(p.q.heads, p.q.rows, 2);
    row_state.require_dtype({arithmetic_dtype(dtype)});
    p.visible = visibility(mask, p.q, p.k.rows, diagonal);
    p.scale = scale;
  }

  std::vector<const Argument*> all() const { return {&q, &k, &v, &mask, &out, &row_state}; }

  const Argument q, k, v, mask, out, row_state;
};

template <typename Backend>
void attention(const Backend& backend, const pybind11::tuple& forward, double scale, int diagonal) {
  AttentionParams p{};
  const AttentionArguments arguments(p, forward, scale, diagonal);
  launch(backend, p, p.row_state, arguments.all());
}

// `backward` is (grad_out, grad_q, grad_k, grad_v, workspace).
template <typename Backend>
void attention_backward(const Backend& backend, const pybind11::tuple& forward,
                        const pybind11::tuple& backward, double scale, int diagonal) {
  AttentionBackwardParams p{};
  const AttentionArguments shared(p, forward, scale, diagonal);
  const Argument grad_out("grad_out", backward[0], p.grad_out),
      grad_q("grad_q", backward[1], p.grad_q), grad_k("grad_k", backward[2], p.grad_k),
      grad_v("grad_v", backward[3], p.grad_v), workspace("workspace", backward[4], p.workspace);
  const DType gradient_dtype = Backend::gradient_dtype(p.q.dtype);
  require_like(grad_out, p.out, {p.q.dtype});
  require_like(grad_q, p.q, {gradient_dtype});
  require_like(grad_k, p.k, {gradient_dtype});
  require_like(grad_v, p.v, {gradient_dtype});
  std::vector<const Argument*> arguments = shared.all();
  arguments.insert(arguments.end(), {&grad_out, &grad_q, &grad_k, &grad_v, &workspace});
  launch(backend, p, p.row_state, arguments);
}

template <typename Backend>
pybind11::class_<Backend> bind_backend(pybind11::module_& module, const char* name) {
  // Local, so that the tests can load a second build of this module beside the installed one.
  return pybind11::class_<Backend>(module, name, pybind11::module_local())
      .def("product", &product<Backend>)
      .def("softmax", &softmax<Backend>)
      .def("softmax_backward", &softmax_backward<Backend>)
      .def("attention", &attention<Backend>)
      .def("attention_backward", &attention_backward<Backend>);
}

void bind_cpu(pybind11::module_& module);
void bind_cuda(pybind11::module_& module);

}  // namespace attnhead::bindings

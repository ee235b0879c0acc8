// Inference that the binding takes whole, so that the host keeps ahead of a GPU in decoding.
//
// These take only calls for which attnhead_ext/kernels/_table.py would choose one of its first
// kernels and copy nothing. They decline all others, and a test holds the two to the same choice.
#pragma once

#include <cmath>

#include "bindings/append_call.h"
#include "bindings/attention_calls.h"
#include "bindings/quick_checks.h"

namespace attnhead::bindings {

// Each back end's binding has a `Route` with these:
//
//   using Backend
//   static bool takes(const ProblemCall<Backend, DecodeParams>&)
//   static void launch_fused(ProblemCall<Backend, DecodeParams>&)   with the mask summarized
template <typename Route>
using WholeCall = ProblemCall<typename Route::Backend, DecodeParams>;

template <typename Route>
void launch_inference(WholeCall<Route>& call) {
  if (has_few_queries(call.p)) return launch_decoding(call);
  call.summarize_mask();
  Route::launch_fused(call);
}

// For a call with one batch dimension.
template <typename Backend>
pybind11::object add_new_output(ProblemCall<Backend, DecodeParams>& call, Handle q,
                                bool tokens_first) {
  DecodeParams& p = call.p;
  Sizes sizes{call.inputs.q.batch_size(0), p.q.heads, p.q.rows, p.v.columns};
  if (tokens_first) std::swap(sizes[1], sizes[2]);
  pybind11::object out = new_tensor(q, sizes);
  const DLTensor written = describe(out);
  call.add("out", &written, p.out);
  if (tokens_first) {
    std::swap(p.out.heads, p.out.rows), std::swap(p.out.head_stride, p.out.row_stride);
  }
  return out;
}

// Returns whether it has run the call.
template <typename Route>
bool infer(const typename Route::Backend& backend, Handle problem, Handle results) {
  WholeCall<Route> call(backend, problem);
  if (!Route::takes(call)) return false;
  read_results(call, call.p, Fields(results));
  launch_inference<Route>(call);
  return true;
}

// A user's own arguments, unchecked. Returns the output, or None for a call that Python must look
// at. With `tokens_first` the output is [batch, queries, heads, value dim].
template <typename Route>
pybind11::object attend(const typename Route::Backend& backend, Handle q, Handle k, Handle v,
                        Handle mask, Handle causal, Handle scale, bool from_start, bool grouped,
                        bool tokens_first, bool grad_is_enabled) {
  const bool has_scale = PyFloat_CheckExact(scale.ptr());
  const double given_scale = has_scale ? PyFloat_AS_DOUBLE(scale.ptr()) : 0;
  OrdinaryInputs given;
  if (!PyBool_Check(causal.ptr()) || !(has_scale || scale.is_none()) ||
      !std::isfinite(given_scale) || !given.read(q, k, v, mask, grouped, grad_is_enabled) ||
      !runs_on(backend, given.q.device)) {
    return pybind11::none();
  }
  WholeCall<Route> call(backend, q, [&](Call& own, Problem& p) {
    return read_ordinary(own, p, given.q, given.k, given.v, mask.is_none() ? nullptr : &given.mask);
  });
  if (!Route::takes(call)) return pybind11::none();
  DecodeParams& p = call.p;
  p.causal = causal.ptr() == Py_True, p.from_start = from_start;
  p.scale = has_scale ? given_scale : 1 / std::sqrt(p.q.columns);

  pybind11::object out = add_new_output(call, q, tokens_first);
  launch_inference<Route>(call);
  return out;
}

// A step of generation: appends to the cache that the problem then reads. Returns the output as
// [batch, queries, heads, value dim], or None, with nothing written, for a call that Python must
// look at.
template <typename Route>
pybind11::object step(const typename Route::Backend& backend, Handle given, Handle problem) {
  Call appending;
  AppendParams added{};
  std::optional<WholeCall<Route>> call;
  try {
    read_append(appending, added, Fields(given));
    call.emplace(backend, problem);
  } catch (const std::invalid_argument&) {
    return pybind11::none();
  }
  if (call->inputs.q.batch_dims() != 1 || !Route::takes(*call)) return pybind11::none();
  pybind11::object out = add_new_output(*call, Fields(problem)["q"].value, true);
  appending.launch(backend, added);
  launch_inference<Route>(*call);
  return out;
}

}  // namespace attnhead::bindings

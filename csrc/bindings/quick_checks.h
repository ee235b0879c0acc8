// Tests on tensors that would take Python longer than a small call's kernel. They never raise.
#pragma once

#include <optional>

#include "bindings/dlpack_tensor.h"

namespace attnhead::bindings {

// True only for inputs that attnhead_ext/spec would neither refuse nor change: q, k and v of four
// dimensions that fit one another, and a mask that is None or broadcasts to their scores. Anything
// else goes through Python, which alone has the messages. `tensor_type` is torch.Tensor.
bool are_canonical(Handle tensor_type, Handle q, Handle k, Handle v, Handle mask, bool grouped);

// Canonical inputs that the kernels can read as they are, and that need no gradient.
struct OrdinaryInputs {
  DLTensor q, k, v;
  DLTensor mask;  // with four dimensions, and one row if it repeats that

  OrdinaryInputs() = default;
  OrdinaryInputs(const OrdinaryInputs&) = delete;

  // False for any other inputs, and for empty ones.
  bool read(Handle q, Handle k, Handle v, Handle mask, bool grouped, bool grad_is_enabled);

 private:
  int64_t mask_sizes_[4], mask_strides_[4];
};

// Whether any of the arguments requires a gradient. No answer unless each is None, a number, or of
// exactly one of `types` and with its values in its own memory, on the CPU or a CUDA device. A
// lazily negated tensor has them elsewhere, and so have the tensors of torch's transforms.
std::optional<bool> survey(const pybind11::tuple& types, const pybind11::tuple& arguments);

}  // namespace attnhead::bindings

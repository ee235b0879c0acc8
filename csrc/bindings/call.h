// What every binding does: collect and check its tensors, and then run a back end on them.
// On a GPU all memory is torch's, so that its allocator and its graphs know of it.
#pragma once

#include "bindings/batches.h"
#include "common/params.h"

namespace attnhead::bindings {

// Whether `device` is where the back end's kernels run. Defined beside each back end's binding.
template <typename Backend>
bool runs_on(const Backend& backend, DLDevice device);

class Call {
 public:
  Call() { arguments_.reserve(12); }  // malloc is much quicker up to 1 KiB

  Argument add(const char* name, const DLTensor* source, Tensor& tensor,
               Dims dims = Dims::kMatrices) {
    const Argument argument(name, source, tensor, dims);
    if (tensor.present()) arguments_.push_back(argument);
    return argument;
  }

  // A tensor or None.
  Argument optional(Named source, Tensor& tensor, Dims dims = Dims::kMatrices) {
    if (source.value.is_none()) return add(source.name, nullptr, tensor, dims);
    const DLTensor description = describe(source.value);
    return add(source.name, &description, tensor, dims);
  }

  Argument required(Named source, Tensor& tensor, Dims dims = Dims::kMatrices) {
    const Argument argument = optional(source, tensor, dims);
    argument.require(tensor.present(), "be a tensor");
    return argument;
  }

  // A required tensor of one of the four float dtypes.
  Argument input(Named source, Tensor& tensor) {
    return required(source, tensor)
        .require_dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  }

  // A required tensor of a known shape and dtype.
  void like(Named source, Tensor& tensor, const Tensor& shape, DType dtype) {
    required(source, tensor)
        .require_shape(shape.heads, shape.rows, shape.columns)
        .require_dtype({dtype});
  }

  // An optional number for each of the rows of `per_query`.
  void per_row(Named source, Tensor& tensor, const Tensor& per_query) {
    optional(source, tensor, Dims::kHeadsAndRows)
        .require_shape(per_query.heads, per_query.rows)
        .require_dtype({arithmetic_dtype(per_query.dtype)});
  }

  void mask(Named source, Tensor& tensor, const Tensor& per_query, int keys) {
    optional(source, tensor)
        .broadcast_to(per_query.heads, per_query.rows, keys)
        .require_dtype({DType::kBool, per_query.dtype, DType::kFloat32});
  }

  // Runs the kernel for `As`, which is `params` itself or can be made from it.
  template <typename As = void, typename Backend, typename Params>
  void launch(const Backend& backend, const Params& params) const {
    for (const Argument& argument : arguments_) {
      argument.require(runs_on(backend, argument.source().device), "be on the back end's device");
    }
    backend.make_current();
    const pybind11::gil_scoped_release unlocked;
    for_each_batch_slice(arguments_, [&] {
      if constexpr (std::is_void_v<As>) {
        backend.run(params);
      } else {
        backend.run(As{params});
      }
    });
  }

 private:
  std::vector<Argument> arguments_;
};

inline bool is_empty(const Tensor& tensor) {
  return tensor.heads == 0 || tensor.rows == 0 || tensor.columns == 0;
}

}  // namespace attnhead::bindings

// Reading a DLPack capsule, and checking what it holds. The Python layer has already checked the
// user's arguments; these checks keep a mistake there from becoming a stray memory access.
#pragma once

#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "common/tensor.h"

namespace attnhead::bindings {

// One argument of shape [..., heads, rows, columns], or None.
struct Argument {
  // Fills in `tensor`, as for a single batch.
  Argument(const char* name, pybind11::handle capsule, Tensor& tensor);

  void require(bool condition, const char* requirement) const;
  void require_shape(int heads, int rows, int columns) const;
  void require_dtype(std::initializer_list<DType> allowed) const;
  void require_heads_dividing(int heads) const;

  const char* name;
  Tensor& tensor;
  DLDevice device{};
  std::vector<int64_t> batch_shape, batch_strides;  // strides in bytes
};

}  // namespace attnhead::bindings

// Memory that the binding allocates itself, because a small call would notice Python doing it.
#pragma once

#include <array>
#include <memory>

#include "bindings/dlpack_tensor.h"

namespace attnhead::bindings {

// The sizes or strides of a tensor. torch allows no more dimensions in its own operators.
class Sizes {
 public:
  Sizes(const int64_t* first, int count);
  Sizes(std::initializer_list<int64_t> sizes) : Sizes(sizes.begin(), sizes.size()) {}

  int count() const { return count_; }
  int64_t* data() { return sizes_.data(); }
  int64_t& operator[](int dim) { return sizes_[dim < 0 ? count_ + dim : dim]; }

 private:
  std::array<int64_t, 64> sizes_;
  int count_;
};

// like.new_empty(sizes), in like's dtype unless another is given.
pybind11::object new_tensor(Handle like, Sizes sizes, DType dtype = DType::kAbsent);

// Contiguous and unfilled, on the device of `like`. On the host it needs no tensor, which takes
// several times as long to make. The dtype is int32, float32 or float64.
class Buffer {
 public:
  Buffer(bool on_host, Handle like, Sizes sizes, DType dtype);
  Buffer(const Buffer&) = delete;

  const DLTensor* description() const { return &description_; }
  Handle tensor() const { return tensor_; }  // null on the host

 private:
  Sizes sizes_, strides_;
  std::unique_ptr<char[]> host_memory_;
  pybind11::object tensor_;
  DLTensor description_;
};

}  // namespace attnhead::bindings

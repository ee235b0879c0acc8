#include "bindings/dlpack_tensor.h"

#include <algorithm>
#include <stdexcept>

namespace attnhead::bindings {
namespace {

DType dtype_of(DLDataType type) {
  if (type.code == kDLBool && type.bits == 8) return DType::kBool;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLFloat && type.bits == 64) return DType::kFloat64;
  return DType::kAbsent;
}

}  // namespace

Argument::Argument(const char* name, pybind11::handle capsule, Tensor& tensor)
    : name(name), tensor(tensor) {
  if (capsule.is_none()) return;
  require(PyCapsule_IsValid(capsule.ptr(), "dltensor"), "be a DLPack capsule");
  // The capsule is only borrowed. It keeps the tensor alive, and frees its own record later.
  const DLTensor& source =
      static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
  require(source.ndim >= 3 && source.strides, "have heads, rows and columns, with strides");
  tensor.dtype = dtype_of(source.dtype);
  require(tensor.present(), "be boolean or of a 16, 32 or 64-bit floating-point dtype");

  const int batch_dims = source.ndim - 3;
  const int64_t *shape = source.shape, *sizes = shape + batch_dims;
  require(*std::max_element(sizes, sizes + 3) <= kMaxLength,
          "have at most 2^29 heads, rows and columns");
  const bool empty = std::count(shape, shape + source.ndim, 0);
  require(source.data || empty, "have storage");

  // A stride that is never stepped may be anything, and must not spoil an alignment.
  const auto stride = [&](int dim) {
    return empty || shape[dim] == 1 ? 0 : source.strides[dim] * (source.dtype.bits / 8);
  };
  device = source.device;
  tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.batches = 1;
  tensor.heads = sizes[0];
  tensor.rows = sizes[1];
  tensor.columns = sizes[2];
  tensor.head_stride = stride(batch_dims);
  tensor.row_stride = stride(batch_dims + 1);
  tensor.column_stride = stride(batch_dims + 2);
  batch_shape.assign(shape, sizes);
  for (int dim = 0; dim < batch_dims; ++dim) batch_strides.push_back(stride(dim));
}

void Argument::require(bool condition, const char* requirement) const {
  if (!condition) throw std::invalid_argument(std::string(name) + " must " + requirement);
}

void Argument::require_shape(int heads, int rows, int columns) const {
  require(tensor.heads == heads && tensor.rows == rows && tensor.columns == columns,
          "have a shape that fits the other arguments");
}

void Argument::require_dtype(std::initializer_list<DType> allowed) const {
  require(std::count(allowed.begin(), allowed.end(), tensor.dtype),
          "have a dtype that fits the other arguments");
}

void Argument::require_heads_dividing(int heads) const {
  require(tensor.heads > 0 && heads % tensor.heads == 0,
          "have a head count that divides the largest");
}

}  // namespace attnhead::bindings

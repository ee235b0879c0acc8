#include "bindings/dlpack_tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace attnhead::bindings {

DType dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLFloat && type.bits == 64) return DType::kFloat64;
  if (type.code == kDLBool && type.bits == 8) return DType::kBool;
  if (type.code == kDLUInt && type.bits == 8) return DType::kUInt8;
  if (type.code == kDLInt && type.bits == 8) return DType::kInt8;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  if (type.code == kDLInt && type.bits == 64) return DType::kInt64;
  return DType::kAbsent;
}

// DLPack's table of C functions describes a tensor in a tenth of the time that a capsule takes.
static const DLPackExchangeAPI& exchange_table(Handle type) {
  static Handle last_type;  // nearly always torch.Tensor
  static const DLPackExchangeAPI* last_table;
  if (type.is(last_type)) return *last_table;
  const auto* table = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  if (!table) throw pybind11::error_already_set();
  if (table->header.version.major != DLPACK_MAJOR_VERSION) {
    throw std::runtime_error(
        "this torch has another major version of DLPack; rebuild attnhead_ext");
  }
  last_table = table;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return *table;
}

DLTensor describe(Handle source) {
  DLTensor tensor;
  const DLPackExchangeAPI& table = exchange_table(pybind11::type::handle_of(source));
  if (table.dltensor_from_py_object_no_sync(source.ptr(), &tensor) != 0) {
    throw pybind11::error_already_set();
  }
  return tensor;
}

bool is_chunked(const DLTensor& x) {
  const int64_t size = x.dtype.bits / 8, last = x.ndim - 1;
  int64_t offsets = (reinterpret_cast<uintptr_t>(x.data) + x.byte_offset) | x.shape[last] * size;
  for (int dim = 0; dim < last; ++dim) offsets |= x.strides[dim] * size;
  return offsets % 16 == 0 && x.strides[last] == 1;
}

bool suits_tma(const DLTensor& x) {
  const bool repeats_a_row = x.strides[x.ndim - 2] == 0 && x.shape[x.ndim - 2] > 1;
  const int64_t longest = *std::max_element(x.strides, x.strides + x.ndim);
  return !repeats_a_row && longest * (x.dtype.bits / 8) >> 40 == 0;
}

Argument::Argument(const char* name, const DLTensor* source, Tensor& tensor, Dims dims)
    : tensor(tensor), name_(name) {
  if (!source) return;
  source_ = *source;
  tensor.dtype = dtype_of(source_.dtype);
  require(tensor.present(), "have a dtype that the kernels know");

  const bool has_columns = dims == Dims::kMatrices;
  const bool has_both = has_columns || dims == Dims::kHeadsAndRows;
  const bool has_heads = has_both || dims == Dims::kHeads;
  const bool has_rows = has_both || dims == Dims::kRows;
  batch_dims_ = source_.ndim - has_heads - has_rows - has_columns;
  require(batch_dims_ >= 0 && (source_.strides || source_.ndim == 0),
          "have enough dimensions, with strides");
  empty_ = std::count(source_.shape, source_.shape + source_.ndim, 0);
  require(source_.data || empty_, "have storage");

  tensor.data = static_cast<char*>(source_.data) + source_.byte_offset;
  tensor.batches = 1;
  int dim = batch_dims_;
  const auto take = [&](bool present, int& size, int64_t& step) {
    require(!present || source_.shape[dim] <= kMaxLength,
            "have at most 2^29 heads, rows and columns");
    size = present ? source_.shape[dim] : 1;
    step = present ? stride(dim++) : 0;
  };
  take(has_heads, tensor.heads, tensor.head_stride);
  take(has_rows, tensor.rows, tensor.row_stride);
  take(has_columns, tensor.columns, tensor.column_stride);
}

// A stride that is never stepped may be anything, and must not spoil an alignment.
int64_t Argument::stride(int dim) const {
  return empty_ || source_.shape[dim] == 1 ? 0 : source_.strides[dim] * (source_.dtype.bits / 8);
}

int64_t Argument::batch_size(int dim) const {
  return dim < batch_dims_ ? source_.shape[batch_dims_ - 1 - dim] : 1;
}

int64_t Argument::batch_count() const {
  int64_t count = 1;
  for (int dim = 0; dim < batch_dims_; ++dim) count *= batch_size(dim);
  return count;
}

int64_t Argument::batch_stride(int dim) const {
  return dim < batch_dims_ ? stride(batch_dims_ - 1 - dim) : 0;
}

void Argument::require(bool condition, const char* requirement) const {
  if (!condition) throw std::invalid_argument(std::string(name_) + " must " + requirement);
}

void Argument::require_heads_dividing(int heads) const {
  require(tensor.heads > 0 && heads % tensor.heads == 0,
          "have a head count that divides the largest");
}

const Argument& Argument::require_shape(int heads, int rows, int columns) const {
  const bool fits = tensor.heads == heads && tensor.rows == rows && tensor.columns == columns;
  require(fits || !tensor.present(), "have a shape that fits the other arguments");
  return *this;
}

const Argument& Argument::require_dtype(std::initializer_list<DType> allowed) const {
  require(std::count(allowed.begin(), allowed.end(), tensor.dtype) || !tensor.present(),
          "have a dtype that fits the other arguments");
  return *this;
}

const Argument& Argument::broadcast_to(int heads, int rows, int columns) const {
  if (tensor.heads == 1) tensor.heads = heads;
  if (tensor.rows == 1) tensor.rows = rows;
  if (tensor.columns == 1) tensor.columns = columns;
  return require_shape(heads, rows, columns);
}

}  // namespace attnhead::bindings

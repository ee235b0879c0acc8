// Reading a tensor through DLPack, and checking what it holds. The Python layer has already checked
// the user's arguments; these checks keep a mistake there from becoming a stray memory access.
#pragma once

#include <ATen/dlpack.h>

#include <initializer_list>

#include "bindings/fields.h"
#include "common/tensor.h"

namespace attnhead::bindings {

// Of a torch tensor, which must outlive the result.
DLTensor describe(Handle source);

DType dtype_of(DLDataType type);  // kAbsent if the kernels do not know it

// Whether its rows are whole, aligned 16-byte chunks, as the tensor-core kernels read them.
bool is_chunked(const DLTensor& x);
// TMA cannot repeat a row, and its strides have 40 bits.
bool suits_tma(const DLTensor& x);

// Which dimensions follow an argument's batch dimensions. The others have a size of 1.
enum class Dims { kMatrices, kHeadsAndRows, kHeads, kRows, kNone };

// A tensor that a kernel will be given. It is only borrowed, and must outlive this.
class Argument {
 public:
  // Fills in `tensor`, as for a single batch. With no `source` it stays absent.
  Argument(const char* name, const DLTensor* source, Tensor& tensor, Dims dims);

  void require(bool condition, const char* requirement) const;
  void require_heads_dividing(int heads) const;

  // These pass an absent tensor.
  const Argument& require_shape(int heads, int rows = 1, int columns = 1) const;
  const Argument& require_dtype(std::initializer_list<DType> allowed) const;
  const Argument& broadcast_to(int heads, int rows, int columns = 1) const;

  // Batch dimensions count from the innermost. Those that the tensor lacks have a size of 1.
  int batch_dims() const { return batch_dims_; }
  int64_t batch_size(int dim) const;
  int64_t batch_stride(int dim) const;  // in bytes

  int64_t batch_count() const;

  const DLTensor& source() const { return source_; }

  Tensor& tensor;

 private:
  int64_t stride(int dim) const;

  const char* name_;
  DLTensor source_{};
  int batch_dims_ = 0;
  bool empty_ = false;
};

}  // namespace attnhead::bindings

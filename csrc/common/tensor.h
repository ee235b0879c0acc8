// Views of the caller's memory. Strides are in bytes and 64 bits wide.
#pragma once

#include <cstdint>

#include "common/range.h"

namespace attnhead {

// Rows and columns are ints. This leaves room to add two of them and round up to a tile.
constexpr int kMaxLength = 1 << 29;

enum class DType : int {
  kAbsent,
  kBool,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

ATTNHEAD_INLINE constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

ATTNHEAD_INLINE constexpr int element_bytes(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return is_16_bit(dtype) ? 2 : 1;
}

// The dtype that arithmetic on `dtype` is done in.
constexpr DType arithmetic_dtype(DType dtype) { return is_16_bit(dtype) ? DType::kFloat32 : dtype; }

// nvcc cannot know this of a pointer that it reads from shared memory, and would use slower loads.
ATTNHEAD_INLINE char* in_global_memory(char* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

struct Matrix {
  char* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  int rows = 0, columns = 0;
  DType dtype = DType::kAbsent;

  ATTNHEAD_INLINE bool present() const { return dtype != DType::kAbsent; }

  ATTNHEAD_INLINE char* address(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }

  template <typename T>
  ATTNHEAD_INLINE T& at(int row, int column) const {
    return *reinterpret_cast<T*>(in_global_memory(address(row, column)));
  }

  // An element of an int32 or int64 matrix.
  ATTNHEAD_INLINE int64_t integer(int row = 0) const {
    return dtype == DType::kInt32 ? at<int32_t>(row, 0) : at<int64_t>(row, 0);
  }

  ATTNHEAD_INLINE Matrix block(Range row_range, Range column_range) const {
    Matrix part = *this;
    part.data = address(row_range.begin, column_range.begin);
    part.rows = row_range.size();
    part.columns = column_range.size();
    return part;
  }

  ATTNHEAD_INLINE Matrix slice_rows(Range range) const { return block(range, {0, columns}); }

  ATTNHEAD_INLINE Matrix transposed() const {
    return {data, column_stride, row_stride, columns, rows, dtype};
  }
};

// Whether neighbouring rows are closer in memory than neighbouring columns.
ATTNHEAD_INLINE bool is_column_major(const Matrix& matrix) {
  return matrix.row_stride != 0 && matrix.row_stride < matrix.column_stride;
}

// [batches, heads, rows, columns]: the first matrix, and the way to the others.
struct Tensor : Matrix {
  int64_t batches = 0, batch_stride = 0, head_stride = 0;
  int heads = 0;

  ATTNHEAD_INLINE Matrix matrix(int64_t batch, int head) const {
    Matrix one = *this;
    one.data += batch * batch_stride + head * head_stride;
    return one;
  }

  // The matrix that serves `head` of `all_heads`, when groups of them share one of ours.
  ATTNHEAD_INLINE Matrix shared_matrix(int64_t batch, int head, int all_heads) const {
    return matrix(batch, head / (all_heads / heads));
  }
};

}  // namespace attnhead

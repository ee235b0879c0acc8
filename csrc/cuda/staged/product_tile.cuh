// What the two product kernels share: which output tile a block owns, and the operands it sums.
#pragma once

#include "common/params.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace attnhead::cuda {

// A step is one tile of the depth, in one of the heads that the output sums over.
template <int Rows, int Columns, int Depth>
class ProductTile {
 public:
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth;

  static int64_t count(const ProductParams& p) {
    return row_tile_count(p.out, Rows) * ceil_div(p.out.columns, Columns);
  }

  __device__ explicit ProductTile(const ProductParams& p)
      : p_(p), place_(p.out, Rows, blockIdx.x / ceil_div(p.out.columns, Columns)) {
    const int group = p.heads / p.out.heads;
    rows_ = tile_at(place_.first_row / Rows, Rows, p.out.rows);
    columns_ = tile_at(blockIdx.x % ceil_div(p.out.columns, Columns), Columns, p.out.columns);
    head_ = place_.head * group;
    end_head_ = p.left.columns > 0 ? head_ + group : head_;
    if (has_step()) find_operands();
  }

  __device__ bool has_step() const { return head_ < end_head_; }

  __device__ void next_step() {
    if (++depth_tile_ * Depth < p_.left.columns) return;
    depth_tile_ = 0, ++head_;
    if (has_step()) find_operands();
  }

  __device__ Matrix left() const { return left_.block(rows_, depth()); }
  __device__ Matrix right() const { return right_.block(depth(), columns_); }
  __device__ Matrix out() const { return place_.of(p_.out).block(rows_, columns_); }

  // Writes one sum, if it lies inside the output, as T or as T's arithmetic type.
  template <typename T>
  __device__ void write(int row, int column, Arithmetic<T> sum) const {
    using A = Arithmetic<T>;
    if (row >= rows_.size() || column >= columns_.size()) return;
    sum *= A(p_.scale);
    if (is_16_bit(p_.out.dtype)) {
      out().template at<T>(row, column) = narrow<T>(sum);
    } else {
      A& target = out().template at<A>(row, column);
      target = p_.accumulate ? target + sum : sum;
    }
  }

 private:
  __device__ Range depth() const { return tile_at(depth_tile_, Depth, p_.left.columns); }

  __device__ void find_operands() {
    left_ = p_.left.shared_matrix(place_.batch, head_, p_.heads);
    right_ = p_.right.shared_matrix(place_.batch, head_, p_.heads);
  }

  const ProductParams& p_;
  const RowTile place_;
  Range rows_, columns_;
  int head_, end_head_, depth_tile_ = 0;
  Matrix left_, right_;
};

// Whether neighbouring rows are closer in memory than neighbouring columns.
ATTNHEAD_INLINE bool is_column_major(const Matrix& matrix) {
  return matrix.row_stride != 0 && matrix.row_stride < matrix.column_stride;
}

void launch_tensor_core_product(const Backend& backend, const ProductParams& p);

}  // namespace attnhead::cuda

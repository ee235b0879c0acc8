// What the two product kernels share: which output tile a block owns, and the operands it sums.
#pragma once

#include "common/params.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace attnhead::cuda {

// A step is one tile of the depth, in one of the heads that the output sums over. Steps
// in dead cells are left out.
template <int Rows, int Columns, int Depth>
class ProductTile {
 public:
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth;
  static_assert(Rows == kLiveCell && kLiveCell % Columns == 0 && kLiveCell % Depth == 0);

  static int64_t count(const ProductParams& p) {
    return row_tile_count(p.out, Rows) * ceil_div(p.out.columns, Columns);
  }

  __device__ explicit ProductTile(const ProductParams& p)
      : p_(p), place_(p.out, Rows, blockIdx.x / ceil_div(p.out.columns, Columns)) {
    const int group = p.heads / p.out.heads;
    rows_ = tile_at(place_.first_row / Rows, Rows, p.out.rows);
    columns_ = tile_at(blockIdx.x % ceil_div(p.out.columns, Columns), Columns, p.out.columns);
    head_ = place_.head * group;
    end_head_ = head_ + group;
    find_operands();
    find_step();
  }

  __device__ bool has_step() const { return head_ < end_head_; }

  // Before the first step: whether the output is to stay as it is.
  __device__ bool is_idle() const {
    if (has_step() || !p_.live.present()) return false;
    // With no depth, even a live cell has no step, and must get zeros.
    return p_.accumulate || (p_.live_cells == LiveCells::kOfOut && p_.left.columns > 0);
  }

  __device__ void next_step() {
    depth_.begin += Depth;
    find_step();
  }

  __device__ Matrix left() const { return left_.block(rows_, depth_); }
  __device__ Matrix right() const { return right_.block(depth_, columns_); }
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
  __device__ void find_operands() {
    left_ = p_.left.shared_matrix(place_.batch, head_, p_.heads);
    right_ = p_.right.shared_matrix(place_.batch, head_, p_.heads);
  }

  // Goes on to the first step that has something to multiply, which may be the current one.
  __device__ void find_step() {
    while (true) {
      while (depth_.begin < p_.left.columns) {
        const int cell = depth_.begin / kLiveCell;
        depth_.end = smaller(depth_.begin + Depth, live_end(cell));
        if (!depth_.empty()) return;
        depth_.begin = (cell + 1) * kLiveCell;
      }
      depth_.begin = 0;
      if (++head_ == end_head_) return;
      find_operands();
    }
  }

  // Where the depth that counts ends, as seen from one of its cells.
  __device__ int live_end(int cell) const {
    if (!p_.live.present()) return p_.left.columns;
    const Matrix live = p_.live.shared_matrix(place_.batch, head_, p_.heads);
    const int row_cell = rows_.begin / kLiveCell;
    if (p_.live_cells == LiveCells::kOfLeft) {
      // Keys past a cache's length may hold NaN, which a weight of zero would not remove.
      return smaller(cell * kLiveCell + live.at<uint8_t>(row_cell, cell), p_.left.columns);
    }
    const bool is_live = p_.live_cells == LiveCells::kOfOut
                             ? live.at<uint8_t>(row_cell, columns_.begin / kLiveCell)
                             : live.at<uint8_t>(cell, row_cell);
    return is_live ? p_.left.columns : 0;
  }

  const ProductParams& p_;
  const RowTile place_;
  Range rows_, columns_, depth_{0, 0};
  int head_, end_head_;
  Matrix left_, right_;
};

void launch_tensor_core_product(const Backend& backend, const ProductParams& p);

}  // namespace attnhead::cuda

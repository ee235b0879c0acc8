// Brings memory that a worker will soon need into the L2 cache, while its products run.
//
// A product's inner loop asks for a few bytes at each step. Asking for many lines at once gains
// nothing: they fill the buffers that the product's own loads need.
#pragma once

#include "cpu/simd/vector.h"

namespace attnhead::cpu {
namespace {

class Prefetcher {
 public:
  // Where to prefetch at each step of a loop.
  struct Sweep {
    const char* address;
    int64_t stride;

    ATTNHEAD_INLINE void step() {
      __builtin_prefetch(address, 0, 2);
      address += stride;
    }
  };

  // The next matrices, most urgent first, in place of any earlier ones. Only those with rows of
  // neighbouring elements are fetched.
  template <size_t Count>
  void expect(const Matrix (&matrices)[Count]) {
    static_assert(Count <= std::extent_v<decltype(runs_)>);
    count_ = next_ = 0, done_ = 0;
    for (const Matrix& m : matrices) {
      const int64_t row_bytes = m.columns * m.column_stride;
      if (m.rows == 0 || row_bytes == 0 || m.column_stride > int{sizeof(double)}) continue;
      runs_[count_++] = m.row_stride == row_bytes ? Runs{m.data, 0, m.rows * row_bytes, 1}
                                                  : Runs{m.data, m.row_stride, row_bytes, m.rows};
    }
  }

  // A block of short rows that is needed at once. Each sweep goes down one cache line of them.
  void expect_first(const Matrix& block) {
    const int64_t row_bytes = block.columns * block.column_stride;
    if (block.row_stride == 0 || block.column_stride > int{sizeof(double)}) return;
    urgent_ = {block.data, block.row_stride, row_bytes, block.rows};
  }

  // The next part, spread over a loop of `steps`. With nothing left, a sweep that fetches nothing
  // new.
  ATTNHEAD_INLINE Sweep take(int steps) {
    if (urgent_.bytes > 0) {
      const Sweep down{urgent_.first, urgent_.stride};
      urgent_.first += kLineBytes, urgent_.bytes -= kLineBytes;
      return down;
    }
    if (next_ == count_) return {reinterpret_cast<const char*>(this), 0};
    Runs& runs = runs_[next_];
    const int64_t left = runs.bytes - done_;
    Sweep sweep{runs.first + done_, kBytesPerStep};
    done_ += steps * kBytesPerStep;
    if (done_ >= runs.bytes) {
      sweep.stride = ceil_div<int>(left, steps);
      done_ = 0;
      runs.first += runs.stride;
      next_ += --runs.count == 0;
    }
    return sweep;
  }

 private:
  // About a byte for each vector multiply-add, which a shared cache can supply.
  static constexpr int kBytesPerStep = 6 * kBlockVectors, kLineBytes = 64;

  struct Runs {
    const char* first;
    int64_t stride, bytes;
    int count;
  };
  Runs runs_[4], urgent_{};
  int count_ = 0, next_ = 0;
  int64_t done_ = 0;  // of the current run
};

}  // namespace
}  // namespace attnhead::cpu

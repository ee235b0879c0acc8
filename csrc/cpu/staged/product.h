// The batched product behind qk_scores, aggregate_values and their gradients.
#pragma once

#include "cpu/product/multiply.h"
#include "cpu/tile/pack.h"

namespace attnhead::cpu {
namespace {

// A task is one tile of the output.
template <typename A>
class ProductWorker {
 public:
  static constexpr int kRows = 96, kColumns = 256, kDepth = 128;

  static int64_t tasks(const ProductParams& p) {
    return p.out.batches * p.out.heads * ceil_div(p.out.rows, kRows) *
           ceil_div(p.out.columns, kColumns);
  }

  explicit ProductWorker(const ProductParams& params)
      : p_(params),
        left_(kRows, kDepth),
        right_(kDepth, std::min(kColumns, p_.out.columns)),
        sums_(kRows, std::min(kColumns, p_.out.columns)) {}

  void run(int64_t task) {
    const Range columns =
        tile_at(take_digit(task, ceil_div(p_.out.columns, kColumns)), kColumns, p_.out.columns);
    const Range rows = tile_at(take_digit(task, ceil_div(p_.out.rows, kRows)), kRows, p_.out.rows);
    const int out_head = take_digit(task, p_.out.heads);
    const int64_t batch = task;

    const Tile<A> sums = sums_.tile(rows.size(), columns.size());
    sums.fill(0);
    const int group = p_.heads / p_.out.heads;
    for (int head = out_head * group; head < (out_head + 1) * group; ++head) {
      const Matrix left = p_.left.shared_matrix(batch, head, p_.heads);
      const Matrix right = p_.right.shared_matrix(batch, head, p_.heads);
      for (const Range depth : Tiles{{0, left.columns}, kDepth}) {
        const Range next = depth.following(kDepth, left.columns);
        ahead_.expect({left.block(rows, next), right.block(next, columns)});
        multiply_onto(as_is(pack(left.block(rows, depth), left_)),
                      pack(right.block(depth, columns), right_), sums, ahead_);
      }
    }
    unpack<A>(sums, p_.out.matrix(batch, out_head).block(rows, columns), p_.scale);
  }

 private:
  const ProductParams& p_;
  const Scratch<A> left_, right_, sums_;
  Prefetcher ahead_;
};

}  // namespace
}  // namespace attnhead::cpu

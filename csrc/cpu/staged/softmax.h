// Masked softmax over whole rows, and its gradient. Keys lie on the vector lanes.
#pragma once

#include "cpu/tile/logits.h"

namespace attnhead::cpu {
namespace {

// A task is as many rows of one head as stay in the first-level cache.
struct RowTask {
  int64_t batch;
  int head;
  Range rows;

  static int rows_each(const Tensor& shape) { return clamp(4096 / shape.columns, 1, shape.rows); }

  static int64_t count(const Tensor& shape) {
    return shape.batches * shape.heads * ceil_div(shape.rows, rows_each(shape));
  }

  RowTask(const Tensor& shape, int64_t task) {
    const int size = rows_each(shape);
    rows = tile_at(take_digit(task, ceil_div(shape.rows, size)), size, shape.rows);
    head = take_digit(task, shape.heads);
    batch = task;
  }

  Matrix of(const Tensor& tensor) const { return tensor.matrix(batch, head).slice_rows(rows); }
};

// The sum of term(column) over a row's registers, in runs, so that rounding grows slowly.
template <typename A, typename Term>
ATTNHEAD_INLINE A sum_along_row(int columns, Term term) {
  double total = 0;
  for (const Range run : Tiles{{0, columns}, 64 * kLanes<A>}) {
    Vector<A> sum{};
    for (int column = run.begin; column < run.end; column += kLanes<A>) sum += term(column);
    total += sum_of_lanes<A>(sum);
  }
  return total;
}

template <typename A>
class SoftmaxWorker {
 public:
  static int64_t tasks(const SoftmaxParams& p) { return RowTask::count(p.pattern); }

  explicit SoftmaxWorker(const SoftmaxParams& params)
      : p_(params), scores_(RowTask::rows_each(p_.pattern), p_.pattern.columns) {}

  void run(int64_t index) {
    const RowTask task(p_.pattern, index);
    const Range keys{0, p_.visible.keys_seen_by(task.rows).end}, all_keys{0, p_.pattern.columns};
    const Range rows{0, task.rows.size()};

    const Tile<A> pattern = scores_.tile(rows.size(), all_keys.size());
    pattern.slice_columns({round_up(keys.end, kLanes<A>), all_keys.end}).fill(0);
    const Tile<A> scores = pack(task.of(p_.scores).block(rows, keys), scores_);
    if (p_.mask.present()) mask_scores(scores, task.of(p_.mask).block(rows, keys));
    for (int row = 0; row < scores.rows; ++row) {
      hide_from(p_.visible.keys_seen_by(task.rows.begin + row).end, scores.single_row(row));
      softmax(scores.single_row(row));
    }
    unpack(pattern, task.of(p_.pattern));
  }

 private:
  __attribute__((flatten)) static void softmax(const Tile<A> row) {
    Vector<A> largest = broadcast<A>(-INFINITY);
    row.for_each([&](Vector<A>& x, int, int) { largest = maximum(largest, x); });
    exponentiate_row(row, softmax_shift(max_of_lanes<A>(largest)));
    const A normalizer = softmax_normalizer(
        sum_along_row<A>(row.columns, [=](int column) { return row.vector(0, column); }));
    row.for_each([=](Vector<A>& x, int, int) { x *= normalizer; });
  }

  const SoftmaxParams& p_;
  const Scratch<A> scores_;
};

template <typename A>
class SoftmaxBackwardWorker {
 public:
  static int64_t tasks(const SoftmaxBackwardParams& p) { return RowTask::count(p.pattern); }

  explicit SoftmaxBackwardWorker(const SoftmaxBackwardParams& params)
      : p_(params),
        pattern_(RowTask::rows_each(p_.pattern), p_.pattern.columns),
        grad_(RowTask::rows_each(p_.pattern), p_.pattern.columns) {}

  void run(int64_t index) {
    const RowTask task(p_.pattern, index);
    const Tile<A> pattern = pack(task.of(p_.pattern), pattern_);
    const Tile<A> grad = pack(task.of(p_.grad_pattern), grad_);
    for (int row = 0; row < grad.rows; ++row) {
      A delta = sum_along_row<A>(grad.columns, [=](int column) {
        return pattern.vector(row, column) * grad.vector(row, column);
      });
      // Rounded weights do not add up to 1, so a dP that is the same for all would not cancel.
      if (is_16_bit(p_.pattern.dtype)) {
        const auto weights = [=](int column) { return pattern.vector(row, column); };
        delta *= softmax_normalizer(sum_along_row<A>(grad.columns, weights));
      }
      grad.single_row(row).for_each(
          [=](Vector<A>& x, int, int column) { x = pattern.vector(row, column) * (x - delta); });
    }
    unpack(grad, task.of(p_.grad_scores));
  }

 private:
  const SoftmaxBackwardParams& p_;
  const Scratch<A> pattern_, grad_;
};

}  // namespace
}  // namespace attnhead::cpu

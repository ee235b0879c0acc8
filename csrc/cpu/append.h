// Adds tokens to a cache. See common/append.h.
#pragma once

#include "cpu/tile/pack.h"

namespace attnhead::cpu {
namespace {

// A task is a run of rows or of extras, long enough that a decoding step stays on one thread.
template <typename A>
class AppendWorker {
 public:
  static int64_t tasks(const AppendParams& p) {
    return ceil_div(AppendRow::count(p) + AppendExtras::count(p), kPerTask);
  }

  explicit AppendWorker(const AppendParams& params) : p_(params) {}

  void run(int64_t task) const {
    const int64_t rows = AppendRow::count(p_), all = rows + AppendExtras::count(p_);
    for (int64_t index = task * kPerTask; index < std::min((task + 1) * kPerTask, all); ++index) {
      index < rows ? write(AppendRow(p_, index)) : AppendExtras::run(p_, index - rows);
    }
  }

 private:
  static constexpr int64_t kPerTask = 512;
  enum { kGiven, kCos, kSin, kTurned, kRows };  // of the scratch

  void write(AppendRow row) const {
    if (!row.to.tokens.present()) return;
    Tile<A> values = widened(row.from, kGiven);
    if (row.cos.present()) {
      widened(row.cos, kCos), widened(row.sin, kSin);
      values = scratch_.tile(kRows, values.columns).single_row(kTurned);
      values.fill(0);
      for (int column = 0; column < values.columns; ++column) {
        values.data[column] = row.turned(p_, column, [](const Matrix& x, int at) {
          return reinterpret_cast<const A*>(x.data)[at];
        });
      }
    }
    row.to.scales.present() ? write_int8(values, row.to) : unpack(values, row.to.tokens);
    row.write_position();
  }

  // Copies `source` into a row of the scratch, and points it there.
  Tile<A> widened(Matrix& source, int scratch_row) const {
    const Tile<A> tile = scratch_.tile(kRows, source.columns).single_row(scratch_row);
    pack<A>(source, tile);
    source.data = reinterpret_cast<char*>(tile.data);
    return tile;
  }

  static void write_int8(const Tile<A> values, const KvRun& to) {
    float largest = 0;
    for (int i = 0; i < values.columns; ++i) largest = larger_size(largest, values.data[i]);
    const float scale = to.scales.at<float>(0, 0) = int8_scale(largest);
    const Matrix row = to.tokens;  // a local copy cannot be aliased by the stores
    for (int i = 0; i < values.columns; ++i) row.at<int8_t>(0, i) = to_int8(values.data[i], scale);
  }

  const AppendParams& p_;
  const Scratch<A> scratch_{kRows, std::max(p_.k.columns, p_.v.columns)};
};

}  // namespace
}  // namespace attnhead::cpu

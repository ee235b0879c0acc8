// Tiles of K or V as a product's left operand. Those that had to be converted are kept, because a
// thread's next queries are mostly of the same KV head.
#pragma once

#include "cpu/product/multiply.h"
#include "cpu/product/operands.h"
#include "cpu/tile/pack_keys.h"

namespace attnhead::cpu {
namespace {

template <typename A>
using Head = attnhead::Head<A, KvPages>;

constexpr int kKeyTile = 16 * kBlockRows;
static_assert(kKeyTile % kCellKeys == 0);
static_assert(kKeyTile % 2 == 0, "keys pair up alike in a tile and in the sequence");

// Which of an operand's dimensions the product sums over.
enum class Depth { kDims, kKeys };

template <typename A, bool Paired, Depth Along>
class KeyOperands {
 public:
  // `tensor` is K or V, and is read for `most_queries` at a time.
  KeyOperands(const Problem& p, const Tensor& tensor, int most_queries)
      : count_(slots_for(p, tensor, most_queries)),
        room_(std::min(count_ * kKeyTile, tensor.rows), tensor.columns),
        slots_(new Slot[count_]) {}

  // The whole tile that `keys` start.
  Tile<A> load(const KvPages& all, Range keys) {
    const Range whole = tile_at(keys.begin / kKeyTile, kKeyTile, all.keys());
    if (const Matrix run = all.run(whole).tokens; run.rows == whole.size()) {
      if (const auto tile = as_it_is(run)) return *tile;
    }
    const int index = index_of(keys);
    Slot& slot = slots_[index];
    if (slot.holds(all, keys)) return slot.tile;
    const Tile<A> tile = pack_keys(all, whole, room_.tile(0, 0).single_row(index * kKeyTile));
    slot = {all, whole, Along == Depth::kDims ? Form::by_columns(tile) : Form::by_rows(tile, tile)};
    return slot.tile;
  }

  // The memory that `load` will read, or its first page.
  Matrix memory(const KvPages& all, Range keys) const {
    const Slot& slot = slots_[index_of(keys)];
    if (keys.empty() || !slot.holds(all, keys)) return all.run(keys).tokens;
    const int pitch = slot.tile.pitch;
    return {reinterpret_cast<char*>(slot.tile.data), pitch * int64_t{sizeof(A)}, sizeof(A),
            slot.tile.rows, pitch};
  }

 private:
  using Form = Operands<A, Paired>;
  static constexpr int kMostBytes = 4 << 20;  // later tiles share the last slot

  struct Slot {
    std::optional<KvPages> source;
    Range keys{};
    Tile<A> tile{};

    bool holds(const KvPages& all, Range some) const {
      return keys.contains(some.begin) && source->is_same_as(all);
    }
  };

  // The caller's own memory, if the product can read that.
  static std::optional<Tile<A>> as_it_is(const Matrix& x) {
    if (x.dtype == DType::kInt8 || (Paired && Along == Depth::kKeys)) return std::nullopt;
    if (!Paired) return in_place<A, A>(x);
    if (x.columns % 2 != 0) return std::nullopt;
    return in_place<A, A>(
        {x.data, x.row_stride, 2 * x.column_stride, x.rows, x.columns / 2, DType::kFloat32});
  }

  static int slots_for(const Problem& p, const Tensor& tensor, int most_queries) {
    const bool is_read_again = p.q.rows > most_queries || p.largest_group > 1;
    if (!is_read_again || (!p.is_paged() && as_it_is(tensor))) return 1;
    const int fit = kMostBytes / (kKeyTile * sizeof(A) * std::max(tensor.columns, 16));
    return clamp(ceil_div(tensor.rows, kKeyTile), 1, fit);
  }

  int index_of(Range keys) const { return std::min(keys.begin / kKeyTile, count_ - 1); }

  const int count_;
  const Scratch<A> room_;
  const std::unique_ptr<Slot[]> slots_;
};

}  // namespace
}  // namespace attnhead::cpu

// Dropout on a tile in registers.
#pragma once

#include <type_traits>

#include "common/dropout.h"
#include "common/head.h"

namespace attnhead::cuda {

// Bit i says whether dropout keeps the draw's key i, of its 8.
__device__ __forceinline__ unsigned kept_of_draw(const Dropout& dropout, int query, int draw) {
  uint32_t bits[4];
  draw_bits<uint32_t>(bits, dropout.seed, query, draw,
                      [](uint32_t word, uint32_t c) { return uint64_t{word} * c; });
  unsigned kept = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) kept |= is_kept(bits[i / 2], i % 2, dropout.threshold) << i;
  return kept;
}

// The same, from the bit of `key` on.
__device__ __forceinline__ unsigned kept_from(const Dropout& dropout, int query, unsigned key) {
  return kept_of_draw(dropout, query, draw_of_key(key)) >> (key % kDropoutRun / 8 * 2 + key % 2);
}

// One bit for each of a thread's values of the tile that starts at `query` and `key`.
template <typename Tile>
class KeptWeights {
  static constexpr int kPerDraw = smaller(Tile::kThreadColumns, 8);
  static constexpr int kCount = Tile::kThreadRows * Tile::kThreadColumns;
  using Bits = std::conditional_t<kCount <= 32, uint32_t, uint64_t>;
  static_assert(kCount <= 64);

 public:
  KeptWeights() = default;

  __device__ __forceinline__ KeptWeights(const Problem& p, const Dropout& dropout, int query,
                                         int key) {
    if (!p.seeds.present()) return;
    const auto corner = Tile::fresh_corner();
    query += corner.row, key += corner.column;
#pragma unroll 2  // more draws at once would spill
    for (unsigned bit = 0; bit < kCount; bit += kPerDraw) {
      const unsigned some = kept_from(dropout, query + Tile::row_step(bit / Tile::kThreadColumns),
                                      key + Tile::column_step(bit % Tile::kThreadColumns));
      kept_ |= Bits{some % (1 << kPerDraw)} << bit;
    }
  }

  __device__ __forceinline__ void drop(const Problem& p, Tile& tile) const {
    if (!p.seeds.present()) return;
    tile.for_each([&](float& value, int i, int j) {
      value = kept_ >> (i * Tile::kThreadColumns + j) & 1 ? value : 0;
    });
  }

 private:
  Bits kept_ = 0;
};

}  // namespace attnhead::cuda

// Dropout on a tile in registers.
#pragma once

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
  static_assert(Tile::kThreadRows * Tile::kThreadColumns <= 32);

 public:
  __device__ __forceinline__ KeptWeights(const Problem& p, const Dropout& dropout, int query,
                                         int key)
      : drops_(p.seeds.present()) {
    if (!drops_) return;
#pragma unroll
    for (int bit = 0; bit < Tile::kThreadRows * Tile::kThreadColumns; bit += kPerDraw) {
      const unsigned some = kept_from(dropout, query + Tile::row(bit / Tile::kThreadColumns),
                                      key + Tile::column(bit % Tile::kThreadColumns));
      kept_ |= some % (1 << kPerDraw) << bit;
    }
  }

  __device__ __forceinline__ void drop(Tile& tile) const {
    if (!drops_) return;
    tile.for_each([&](float& value, int i, int j) {
      value = kept_ >> (i * Tile::kThreadColumns + j) & 1 ? value : 0;
    });
  }

 private:
  const bool drops_;
  unsigned kept_ = 0;
};

}  // namespace attnhead::cuda

// Which weights dropout keeps. attnhead_ext/_dropout.py is the same in PyTorch.
//
// A head has its own seed, and a weight's 16 random bits depend only on that seed, its query and
// its key. The generator is Philox4x32 with 7 rounds (Salmon et al. 2011).
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace attnhead {

// One draw serves the 8 keys, of an aligned run of 32, that one thread holds of a tensor-core tile.
// Word w of draw d has keys 32 (d / 4) + 8 w + 2 (d % 4) in its low half, and the next in its high.
constexpr int kDropoutRun = 32, kDrawsPerRun = 4;

static ATTNHEAD_INLINE int draw_of_key(unsigned key) { return key / 32 * 4 + key % 8 / 2; }
static ATTNHEAD_INLINE int first_key_of_draw(unsigned draw) { return draw / 4 * 32 + draw % 4 * 2; }

// `Word` holds 32 bits, or is a vector with those in the low half of each lane. multiply(word, c)
// is their 64-bit product. The function is static because each CPU instruction set has a copy.
template <typename Word, typename Multiply>
static ATTNHEAD_INLINE void draw_bits(Word (&bits)[4], uint64_t seed, Word query, Word draw,
                                      Multiply multiply) {
  bits[0] = query, bits[1] = draw, bits[2] = bits[3] = Word{};
  uint32_t low_key = seed, high_key = seed >> 32;
  for (int round = 0; round < 7; ++round) {
    const auto first = multiply(bits[0], 0xD2511F53u), second = multiply(bits[2], 0xCD9E8D57u);
    bits[0] = Word(second >> 32) ^ bits[1] ^ low_key;
    bits[2] = Word(first >> 32) ^ bits[3] ^ high_key;
    bits[1] = Word(second), bits[3] = Word(first);
    low_key += 0x9E3779B9u, high_key += 0xBB67AE85u;
  }
}

// A weight is kept when its 16 bits, the low or the high half of `word`, reach the threshold.
template <typename Word>
static ATTNHEAD_INLINE auto is_kept(Word word, int half, uint32_t threshold) {
  return (half ? word >> 16 : word & 0xffff) >= Word{} + threshold;
}

}  // namespace attnhead

// Matrices spread over a warp's registers, as mma, wgmma, ldmatrix and stmatrix have them. Lane l
// holds row (or column) l / 4, and elements 2 (l % 4) and the next; the first is the low half.
#pragma once

#include "instructions/half.h"
#include "machine/warp.h"

namespace emulator {

inline void require_whole_warp(LaneMask lanes) {
  if (lanes != kAllLanes) fail("this instruction needs all 32 lanes");
}

// [Count, depth]: the rows of a left operand, or the columns of a right one.
template <int Count>
using Lines = std::array<std::array<float, 16>, Count>;

// Each register is an 8 x 8 matrix. They cover all lines at the first 8 depths, then at the rest.
template <int Count>
Lines<Count> unpack(Warp& warp, const std::vector<Slot>& fragment, HalfFormat format) {
  Lines<Count> lines;
  for (int j = 0; j < Count / 4; ++j) {
    const Register& pairs = warp[fragment[j]];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      float* pair = &lines[j % (Count / 8) * 8 + lane / 4][j / (Count / 8) * 8 + lane % 4 * 2];
      pair[0] = format.widen(pairs[lane]);
      pair[1] = format.widen(pairs[lane] >> 16);
    }
  }
  return lines;
}

// out [16, 8] = left @ right + addend, if there is one. Of their four registers, number j is rows
// 8 (j / 2) on, and the columns that are j % 2 modulo 2.
inline void multiply_fragments(Warp& warp, const Lines<16>& left, const Lines<8>& right,
                               const Slot* addend, const Slot* out) {
  using Row = float __attribute__((vector_size(32)));
  Row sums[16] = {};
  for (int k = 0; k < 16; ++k) {
    Row across;
    for (int column = 0; column < 8; ++column) across[column] = right[column][k];
    for (int row = 0; row < 16; ++row) sums[row] += left[row][k] * across;
  }
  const auto flat = std::bit_cast<std::array<std::array<float, 2 * kWarpSize>, 2>>(sums);
  for (int j = 0; j < 4; ++j) {
    const Register before = addend ? warp[addend[j]] : Register{};
    Register& target = warp[out[j]];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      target[lane] = to_bits(from_bits<float>(before[lane]) + flat[j / 2][2 * lane + j % 2]);
    }
  }
}

}  // namespace emulator

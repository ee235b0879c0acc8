// ldmatrix and mma. In every fragment, lane l holds row (or column) l / 4, and elements 2 (l % 4)
// and the next; the first of those is in a register's low half.
#include <cstring>

#include "instructions/half.h"
#include "instructions/types.h"
#include "machine/block.h"

namespace emulator {
namespace {

void require_whole_warp(LaneMask lanes) {
  if (lanes != kAllLanes) fail("a matrix instruction needs all 32 lanes");
}

// Lane 8 j + r gives the address of row r of matrix j.
void load_matrices(Decoder& d) {
  d.require({"sync", "aligned", "m8n8", "shared", "b16"});
  const std::string_view count = d.take_any({"x1", "x2", "x4"});
  if (count.empty()) d.refuse();
  const std::vector<Slot> targets = d.slots(0, count[1] - '0');
  d.emit_collective([=, transpose = d.take("trans"), address = d.address(1)](Warp& warp,
                                                                             LaneMask lanes) {
    require_whole_warp(lanes);
    uint16_t rows[kWarpSize][8];
    for_each_lane(kAllLanes >> (kWarpSize - 8 * targets.size()), [&](int lane) {
      std::memcpy(rows[lane], warp.block.shared.locate(address.of(warp, lane), 16), 16);
    });
    for (size_t j = 0; j < targets.size(); ++j) {
      const auto element = [&](int row, int column) -> uint32_t {
        return transpose ? rows[8 * j + column][row] : rows[8 * j + row][column];
      };
      Register& target = warp[targets[j]];
      for (int lane = 0; lane < kWarpSize; ++lane) {
        target[lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

// One register of a fragment, as the 8 x 8 matrix that it is.
using Square = std::array<std::array<float, 8>, 8>;

Square unpack(const Register& fragment, HalfFormat format) {
  Square square;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    square[lane / 4][lane % 4 * 2] = format.widen(fragment[lane]);
    square[lane / 4][lane % 4 * 2 + 1] = format.widen(fragment[lane] >> 16);
  }
  return square;
}

// out [16, 8] = a [16, 16] @ b [16, 8] + c. Register j of a is rows 8 (j % 2) on, depth 8 (j / 2)
// on. Register j of b is depth 8 j on. Register j of c and out is rows 8 (j / 2) on, and the
// columns that are j % 2 modulo 2.
void multiply_matrices(Decoder& d) {
  d.require({"sync", "aligned", "m16n8k16", "row", "col", "f32", "f32"});
  const std::string_view type = d.take_any({"f16", "bf16"});
  d.require({type});
  const HalfFormat format = HalfFormat::named(type);
  d.emit_collective([format, out = d.slots(0, 4), a = d.slots(1, 4), b = d.slots(2, 2),
                     c = d.slots(3, 4)](Warp& warp, LaneMask lanes) {
    require_whole_warp(lanes);
    using Row = float __attribute__((vector_size(32)));
    Row sums[16] = {};
    for (int half = 0; half < 2; ++half) {
      const Square columns = unpack(warp[b[half]], format);
      const Square left[] = {unpack(warp[a[2 * half]], format),
                             unpack(warp[a[2 * half + 1]], format)};
      for (int k = 0; k < 8; ++k) {
        Row right;
        for (int column = 0; column < 8; ++column) right[column] = columns[column][k];
        for (int row = 0; row < 16; ++row) sums[row] += left[row / 8][row % 8][k] * right;
      }
    }
    float flat[2][2 * kWarpSize];
    std::memcpy(flat, sums, sizeof flat);
    for (int j = 0; j < 4; ++j) {
      const Register addend = warp[c[j]];
      Register& target = warp[out[j]];
      for (int lane = 0; lane < kWarpSize; ++lane) {
        target[lane] = to_bits(from_bits<float>(addend[lane]) + flat[j / 2][2 * lane + j % 2]);
      }
    }
  });
}

const Opcodes kOpcodes{{"ldmatrix", load_matrices}, {"mma", multiply_matrices}};

}  // namespace
}  // namespace emulator

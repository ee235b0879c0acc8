// Makes a mask's summary. See common/mask_summary.h. A warp owns a cell, and each lane one key.
#include "common/mask_summary.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {
namespace {

constexpr int kWarps = 8, kRowsAtOnce = 8;
static_assert(kCellKeys == kWarpSize);

// Stops once the cell is known to have both effects, so a dense bias is hardly read.
template <typename Mask>
__device__ __forceinline__ unsigned effects(const Matrix& cell) {
  const MaskValues plain(cell.dtype);
  const int key = smaller(threadIdx.x % kWarpSize, cell.columns - 1);
  unsigned found = 0;
  for (int first = 0; first < cell.rows && found != (kShows | kChanges); first += kRowsAtOnce) {
#pragma unroll
    for (int row = first; row < first + kRowsAtOnce; ++row) {
      const auto value = widen(cell.at<Mask>(smaller(row, cell.rows - 1), key));
      found |= (value != plain.hiding) * kShows | (value != plain.neutral) * kChanges;
    }
    found = union_over_lanes<kWarpSize>(found);
  }
  return found;
}

__global__ __launch_bounds__(kWarps* kWarpSize) void summarize_mask(const MaskSummaryParams p) {
  unsigned index = blockIdx.x;
  const int column =
      take_digit(index, ceil_div(p.summary.columns, kWarps)) * kWarps + threadIdx.x / kWarpSize;
  if (column >= p.summary.columns) return;
  const RowTile block(p.summary, 1, index);
  const Matrix cell = block.of(p.mask).block(tile_at(block.first_row, kCellQueries, p.mask.rows),
                                             tile_at(column, kCellKeys, p.mask.columns));
  const unsigned found = cell.dtype == DType::kBool       ? effects<uint8_t>(cell)
                         : cell.dtype == DType::kFloat16  ? effects<Float16>(cell)
                         : cell.dtype == DType::kBFloat16 ? effects<BFloat16>(cell)
                         : cell.dtype == DType::kFloat32  ? effects<float>(cell)
                                                          : effects<double>(cell);
  if (threadIdx.x % kWarpSize == 0)
    block.of(p.summary).at<uint8_t>(block.first_row, column) = found;
}

}  // namespace

void Backend::run(const MaskSummaryParams& p) const {
  launch(*this, summarize_mask, row_tile_count(p.summary, 1) * ceil_div(p.summary.columns, kWarps),
         kWarps * kWarpSize, 0, p);
}

}  // namespace attnhead::cuda

// Makes a mask's summary: first each cell's effects, and then its run. See common/mask_summary.h.
#include "common/sparse_mask.h"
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
  for (int first = 0; first < cell.rows && found != kEffects; first += kRowsAtOnce) {
#pragma unroll
    for (int row = first; row < first + kRowsAtOnce; ++row) {
      const auto value = widen(cell.at<Mask>(smaller(row, cell.rows - 1), key));
      found |= (value != plain.hiding) * kShows | (value != plain.neutral) * kChanges;
    }
    found = union_over_lanes<kWarpSize>(found);
  }
  return found;
}

// A warp owns a cell, and each lane one key.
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
    block.of(p.summary).at<unsigned>(block.first_row, column) = found;
}

// Runs go along the rows of these.
struct RunsParams {
  Tensor entries;  // a sparse mask's. Without them, `summary` has the effects so far.
  Tensor summary;
};

// A warp owns a row. It goes from the end, with a cell for each lane.
__global__ __launch_bounds__(kWarps* kWarpSize) void find_runs(const RunsParams p) {
  const RowTile block(p.summary, kWarps);
  const int row = block.first_row + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (row >= p.summary.rows) return;
  const Matrix cells = block.of(p.summary), entries = block.of(p.entries);
  constexpr unsigned kPastTheEnd = kEffects + 1;
  // Of the cell after those at hand: its effects, and the last cell of its run.
  unsigned later_effects = kPastTheEnd;
  int later_last = kMaxLength;
  for (int first = (cells.columns - 1) / kWarpSize * kWarpSize; first >= 0; first -= kWarpSize) {
    const int column = first + lane;
    unsigned own = kPastTheEnd;
    if (column < cells.columns) {
      own = entries.present() ? effects_of_entry(entries.at<int32_t>(row, column))
                              : cells.at<unsigned>(row, column);
    }
    const unsigned next = __shfl_sync(kAllLanes, lane == 0 ? later_effects : own, lane + 1);
    int last = own != next ? column : (lane == kWarpSize - 1 ? later_last : kMaxLength);
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      last = smaller(last, __shfl_sync(kAllLanes, last, smaller(lane + step, kWarpSize - 1)));
    }
    if (column < cells.columns)
      cells.at<unsigned>(row, column) = own | (last - column) << kRunShift;
    later_effects = __shfl_sync(kAllLanes, own, 0), later_last = __shfl_sync(kAllLanes, last, 0);
  }
}

}  // namespace

void Backend::run(const MaskSummaryParams& p) const {
  constexpr int kThreads = kWarps * kWarpSize;
  RunsParams runs{{}, p.summary};
  if (p.mask.dtype == DType::kInt32) {
    runs.entries = p.mask;
  } else {
    const int64_t blocks = row_tile_count(p.summary, 1) * ceil_div(p.summary.columns, kWarps);
    launch(*this, summarize_mask, blocks, kThreads, 0, p);
  }
  if (p.runs_down && p.summary.rows > 1) {
    for (Matrix* x : {&runs.entries, &runs.summary}) *x = x->transposed();
  }
  launch(*this, find_runs, row_tile_count(runs.summary, kWarps), kThreads, 0, runs);
}

}  // namespace attnhead::cuda

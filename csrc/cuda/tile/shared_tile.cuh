// A tile of 16-bit elements in shared memory, and copies between it and global memory.
#pragma once

#include "common/kv_rows.h"
#include "common/tensor.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/target.cuh"

namespace attnhead::cuda {

// The elements in 16 bytes: the unit of cp.async, of ldmatrix rows and of the swizzle.
constexpr int kChunk = 8;

// Whether every row is dense, and starts on a 16-byte boundary.
ATTNHEAD_INLINE bool has_aligned_rows(const Matrix& matrix, int element_size) {
  const bool aligned = (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride) % 16 == 0;
  return aligned && matrix.column_stride == element_size;
}

// Whether every row is a run of whole, aligned chunks.
ATTNHEAD_INLINE bool is_chunked(const Matrix& matrix) {
  return has_aligned_rows(matrix, 2) && matrix.columns % kChunk == 0;
}

// Each row's chunks are permuted so that the same chunk of 8 rows in a row covers all 32 banks. The
// tile is row-major, or `InPanels` of 64 columns. A panel is what TMA and wgmma call 128-byte
// swizzle.
template <typename T, int Rows, int Columns, bool InPanels = false>
struct alignas(InPanels ? 1024 : 128) SharedTile {
  static_assert(sizeof(T) == 2 && Rows % 16 == 0 && (Columns == 32 || Columns % 64 == 0));
  using Element = T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kRowBytes = InPanels ? 128 : 2 * Columns;
  static constexpr int kPanelBytes =
      InPanels ? Rows * 128 : 128;  // from a column to the 64th after

  char bytes[2 * Rows * Columns];

  __device__ static unsigned offset(unsigned row, unsigned column) {
    const unsigned swizzle = Columns == 32 ? row / 2 % 4 : row % 8;
    const unsigned panel = InPanels ? column / 64 : 0;
    return panel * kPanelBytes + row * kRowBytes + (2 * (column - 64 * panel) ^ 16 * swizzle);
  }

  // offset(row + rows, column + columns), from offset(row, column). `rows` is a multiple of 8, and
  // `columns` shares no bit with `column`. With constant steps, this leaves the compiler only a
  // few distinct addresses to keep in registers.
  __device__ static unsigned moved(unsigned origin, int rows, int columns) {
    return (origin ^ (columns % 64 * 2)) + rows * kRowBytes + columns / 64 * kPanelBytes;
  }

  template <typename Piece>
  __device__ Piece& at(unsigned byte_offset) {
    return *reinterpret_cast<Piece*>(bytes + byte_offset);
  }
};

// Calls action(offset in the tile, address in `matrix`, whether that is inside it) for this
// thread's chunks of the tile whose first row is `first_row`.
template <typename Tile, int Threads, typename Action>
__device__ __forceinline__ void for_each_chunk(const Matrix& matrix, int first_row, Action action) {
  constexpr int kChunksPerRow = Tile::kColumns / kChunk, kRowsPerPass = Threads / kChunksPerRow;
  static_assert(Threads % kChunksPerRow == 0 && Tile::kRows % kRowsPerPass == 0);
  const unsigned thread = ptx::fresh_thread_index();
  const int row = thread / kChunksPerRow, column = thread % kChunksPerRow * kChunk;
  const int rows_left = column < matrix.columns ? matrix.rows - first_row - row : 0;
  char* address = matrix.data + (first_row + row) * matrix.row_stride + 2 * column;
#pragma unroll
  for (int down = 0; down < Tile::kRows; down += kRowsPerPass) {
    const unsigned offset = Tile::moved(Tile::offset(row + down % 8, column), down / 8 * 8, 0);
    action(offset, address, down < rows_left);
    address += kRowsPerPass * matrix.row_stride;
  }
}

// Starts loading a chunked matrix from `first_row` on. Past its edges the tile gets zeros.
template <int Threads, typename Tile>
__device__ __forceinline__ void start_load(Tile& tile, const Matrix& source, int first_row) {
  for_each_chunk<Tile, Threads>(source, first_row, [&](unsigned offset, char* from, bool inside) {
    ptx::copy_async(ptx::shared_address(&tile) + offset, from, inside);
  });
}

template <int Threads, typename Tile>
__device__ __forceinline__ void start_load(Tile& tile, KvTile source) {
  start_load<Threads>(tile, source.run, source.first_row);
}

// Every load started so far has landed, and every warp has finished what came before.
__device__ __forceinline__ void finish_loads() {
  ptx::wait_for_copies();
  __syncthreads();
}

template <int Threads, typename Tile>
__device__ __forceinline__ void store(Tile& tile, const Matrix& target, int first_row) {
  for_each_chunk<Tile, Threads>(target, first_row, [&](unsigned offset, char* to, bool inside) {
    if (inside) *reinterpret_cast<uint4*>(in_global_memory(to)) = tile.template at<uint4>(offset);
  });
}

// Calls action(element of the tile, row, column) for this thread's share of the tile.
template <int Threads, typename Tile, typename Action>
__device__ __forceinline__ void for_each_element(Tile& tile, Action action) {
#pragma unroll 8
  for (unsigned index = threadIdx.x; index < Tile::kRows * Tile::kColumns; index += Threads) {
    const int row = index / Tile::kColumns, column = index % Tile::kColumns;
    action(tile.template at<uint16_t>(Tile::offset(row, column)), row, column);
  }
}

// start_load and store for any strides and alignment.

template <int Threads, typename Tile>
__device__ __forceinline__ void start_load_any(Tile& tile, const Matrix& source) {
  if (is_chunked(source)) return start_load<Threads>(tile, source, 0);
  for_each_element<Threads>(tile, [&](uint16_t& element, int row, int column) {
    element = row < source.rows && column < source.columns ? source.at<uint16_t>(row, column) : 0;
  });
}

template <int Threads, typename Tile>
__device__ __forceinline__ void store_any(Tile& tile, const Matrix& target) {
  if (is_chunked(target)) return store<Threads>(tile, target, 0);
  for_each_element<Threads>(tile, [&](uint16_t element, int row, int column) {
    if (row < target.rows && column < target.columns) target.at<uint16_t>(row, column) = element;
  });
}

}  // namespace attnhead::cuda

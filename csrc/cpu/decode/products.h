// Decoding's two products. Each element of K and V is used only a few times, so they are read where
// they lie and converted in registers. Every load also prefetches its place in the next tile, which
// keeps the memory busy all the time.
#pragma once

#include "cpu/tile/pack.h"

namespace attnhead::cpu {
namespace {

// A tile of K or V whose rows are whole registers of neighbouring elements.
template <typename A, typename Format>
struct Stream {
  static constexpr int64_t kSize = sizeof(typename Format::Stored);
  char* data;
  int64_t row_stride, bytes_to_next;
  int rows;

  ATTNHEAD_INLINE Vector<A> vector(int row, int column) const {
    char* const address = data + row * row_stride + column * kSize;
    __builtin_prefetch(address + bytes_to_next, 0, 2);
    return load<A, Format>({address, kSize, kLanes<A>});
  }
};

// Calls `action` with `source` as a Stream: of the caller's memory if that will do, else of a copy.
template <typename A, typename Action>
void with_stream(const Matrix& source, int64_t rows_to_next, const Scratch<A>& room,
                 Action action) {
  with_format<A>(source.dtype, [&](auto format) {
    using Format = decltype(format);
    if constexpr (!std::is_same_v<Format, Boolean<A>>) {
      if (source.column_stride == Stream<A, Format>::kSize && source.columns % kLanes<A> == 0) {
        const int64_t stride = source.row_stride;
        return action(Stream<A, Format>{source.data, stride, rows_to_next * stride, source.rows});
      }
    }
    const Tile<A> copy = pack(source, room);
    action(Stream<A, Plain<A, A>>{reinterpret_cast<char*>(copy.data),
                                  copy.pitch * int64_t{sizeof(A)}, 0, copy.rows});
  });
}

template <typename A>
constexpr int kStreamRows = std::min(4, kLanes<A>);

// scores = q @ k^T, in blocks of `Rows` and then of fewer. Padding lanes repeat the last key.
template <typename A, int Rows = kStreamRows<A>, typename Keys>
__attribute__((flatten, noinline)) void dot_products(const Tile<A> q, const Keys k,
                                                     const Tile<A> scores) {
  constexpr int kKeys = kLanes<A> / Rows;  // so that a block's scores fill one register
  const int whole = q.rows / Rows * Rows;
  for (int key = 0; whole > 0 && key < round_up(k.rows, kLanes<A>); key += kKeys) {
    for (int row = 0; row < whole; row += Rows) {
      Vector<A> sums[kLanes<A>] = {};
      for (int dim = 0; dim < q.columns; dim += kLanes<A>) {
        unrolled<kKeys>([&](int i) {
          const Vector<A> x = k.vector(std::min(key + i, k.rows - 1), dim);
          unrolled<Rows>([&](int r) {
            sums[r * kKeys + i] = multiply_add(q.vector(row + r, dim), x, sums[r * kKeys + i]);
          });
        });
      }
      const Vector<A> block = sum_each<A>(sums);
      unrolled<Rows>([&](int r) {
        std::memcpy(scores.row(row + r) + key, reinterpret_cast<const A*>(&block) + r * kKeys,
                    kKeys * sizeof(A));
      });
    }
  }
  if constexpr (Rows > 1) {
    const Range rest{whole, q.rows};
    if (!rest.empty()) dot_products<A, Rows / 2>(q.slice_rows(rest), k, scores.slice_rows(rest));
  }
}

// For `Rows` rows of out, from `column` on: in strips of `Vectors`, and then of fewer.
template <typename A, int Rows, int Vectors, typename Values>
ATTNHEAD_INLINE void add_strips(const Tile<A> weights, const Values v, const Tile<A> out,
                                int column) {
  for (; column + (Vectors - 1) * kLanes<A> < out.columns; column += Vectors * kLanes<A>) {
    Vector<A> sums[Rows][Vectors] = {};
    for (int key = 0; key < v.rows; ++key) {
      unrolled<Vectors>([&](int i) {
        const Vector<A> x = v.vector(key, column + i * kLanes<A>);
        unrolled<Rows>([&](int r) {
          sums[r][i] = multiply_add(broadcast(weights.row(r)[key]), x, sums[r][i]);
        });
      });
    }
    unrolled<Rows * Vectors>([&](int i) {
      out.vector(i / Vectors, column + i % Vectors * kLanes<A>) += sums[i / Vectors][i % Vectors];
    });
  }
  if constexpr (Vectors > 1) add_strips<A, Rows, Vectors / 2>(weights, v, out, column);
}

// out += weights @ v, in blocks of `Rows` and then of fewer.
template <typename A, int Rows = kStreamRows<A>, typename Values>
__attribute__((flatten, noinline)) void add_values(Tile<A> weights, const Values v, Tile<A> out) {
  for (; out.rows >= Rows; out = out.slice_rows({Rows, out.rows})) {
    add_strips<A, Rows, std::min(8, 4 * kBlockVectors / Rows)>(weights, v, out, 0);
    weights = weights.slice_rows({Rows, weights.rows});
  }
  if constexpr (Rows > 1) {
    if (out.rows > 0) add_values<A, Rows / 2>(weights, v, out);
  }
}

}  // namespace
}  // namespace attnhead::cpu

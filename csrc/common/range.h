// Half-open index ranges, and cutting them into tiles.
#pragma once

#include "common/portability.h"

namespace attnhead {

template <typename Int>
ATTNHEAD_INLINE constexpr Int ceil_div(Int count, Int step) {
  return (count + step - 1) / step;
}

template <typename Int>
ATTNHEAD_INLINE constexpr Int round_up(Int count, Int step) {
  return ceil_div(count, step) * step;
}

ATTNHEAD_INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }
ATTNHEAD_INLINE constexpr int larger(int a, int b) { return a > b ? a : b; }

template <typename Int>
ATTNHEAD_INLINE constexpr int clamp(Int value, int low, int high) {
  return value < low ? low : (value > high ? high : value);
}

// Splits a flat index, innermost dimension first: returns index % base, and divides index by base.
template <typename Int>
ATTNHEAD_INLINE int take_digit(Int& index, int base) {
  const int digit = index % base;
  index /= base;
  return digit;
}

struct Range {
  int begin, end;

  ATTNHEAD_INLINE int size() const { return end - begin; }
  ATTNHEAD_INLINE bool empty() const { return end <= begin; }
  ATTNHEAD_INLINE bool contains(int index) const { return begin <= index && index < end; }

  // The same indices, counted from the start of `outer`.
  ATTNHEAD_INLINE Range within(Range outer) const {
    return {begin - outer.begin, end - outer.begin};
  }

  // The `size` indices after this range, as far as they lie below `limit`.
  ATTNHEAD_INLINE Range following(int size, int limit) const {
    return Range{end, end + size}.clipped({0, limit});
  }

  // The indices of the tiles that this range touches. It must be neither empty nor negative.
  ATTNHEAD_INLINE Range in_tiles_of(unsigned size) const {
    return {int(begin / size), int((end + size - 1) / size)};
  }

  // The part of this range that lies in `bounds`.
  ATTNHEAD_INLINE Range clipped(Range bounds) const {
    const int first = clamp(begin, bounds.begin, bounds.end);
    return {first, clamp(end, first, bounds.end)};
  }
};

// Tile `index` of [0, count). The last tile may be short.
ATTNHEAD_INLINE Range tile_at(int index, int tile_size, int count) {
  return Range{index * tile_size, (index + 1) * tile_size}.clipped({0, count});
}

// for (Range tile : Tiles{range, 64}). The last tile may be short.
struct Tiles {
  Range rest;
  int tile_size;

  Tiles begin() const { return *this; }
  Tiles end() const { return *this; }
  bool operator!=(const Tiles&) const { return !rest.empty(); }
  void operator++() { rest.begin += tile_size; }
  Range operator*() const { return Range{rest.begin, rest.begin + tile_size}.clipped(rest); }
};

}  // namespace attnhead

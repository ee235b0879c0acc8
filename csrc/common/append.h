// Adding tokens to a cache, on every back end. One launch does all that a decoding step needs
// before it attends: it turns q and K by their positions, stores K and V, in int8 too, and writes
// the lengths and the mask that attention then reads.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "common/kv_rows.h"

namespace attnhead {

ATTNHEAD_INLINE int64_t held_tokens(const AppendParams& p, int64_t batch, int kv_head) {
  return p.lengths.present() ? p.lengths.matrix(batch, kv_head).integer() : p.seen;
}

// One token of one head of K, V or q.
struct AppendRow {
  Matrix from;       // [1, dim]
  KvRun to{};        // the same shape, or absent for a token that is left out
  Matrix cos, sin;   // [1, pairs], or absent
  bool fits = true;  // it has a place in the cache, and angles. If not, it has no `to`.

  ATTNHEAD_INLINE static int64_t count(const AppendParams& p) {
    return p.new_k.batches * (2 * of_keys(p) + int64_t{p.q.heads} * p.q.rows);
  }

  ATTNHEAD_INLINE AppendRow(const AppendParams& p, int64_t index) {
    const int64_t batch = index % p.new_k.batches;
    index /= p.new_k.batches;
    if (index < 2 * of_keys(p)) {
      const bool is_key = take_digit(index, 2) == 0;
      const int token = take_digit(index, p.new_k.rows);
      describe_token(p, batch, index, token, is_key);
    } else {
      index -= 2 * of_keys(p);
      const int query = take_digit(index, p.q.rows);
      describe_query(p, batch, index, query);
    }
  }

  // The new value of an element. element(matrix, column) reads one of the first row.
  template <typename Element>
  ATTNHEAD_INLINE auto turned(const AppendParams& p, int column, Element element) const {
    const int pairs = cos.columns;
    if (column >= 2 * pairs) return element(from, column);
    const bool is_first = p.interleaved ? column % 2 == 0 : column < pairs;
    const int apart = p.interleaved ? 1 : pairs;
    const int pair = p.interleaved ? column / 2 : column - (is_first ? 0 : pairs);
    const auto other = element(from, is_first ? column + apart : column - apart);
    return element(from, column) * element(cos, pair) +
           (is_first ? -other : other) * element(sin, pair);
  }

  ATTNHEAD_INLINE void write_position() const {
    if (position_.present()) position_.at<int32_t>(0, 0) = position_value_;
  }

 private:
  ATTNHEAD_INLINE static int64_t of_keys(const AppendParams& p) {
    return int64_t{p.new_k.heads} * p.new_k.rows;
  }

  ATTNHEAD_INLINE void describe_token(const AppendParams& p, int64_t batch, int kv_head, int token,
                                      bool is_key) {
    from = (is_key ? p.new_k.matrix(batch, kv_head) : p.new_v.matrix(batch, kv_head))
               .slice_rows({token, token + 1});
    const int64_t step = p.steps.present() ? p.steps.matrix(batch, kv_head).integer(token) : token;
    if (step < 0) return;
    const int64_t held = held_tokens(p, batch, kv_head), key = held + step;
    fits = held >= 0 && held < p.k.rows - step && lies_in_a_page(p.k.pages, batch, kv_head, key);
    if (fits && is_key) take_angles(p, key);
    if (!fits) return;
    const Rows all{batch, kv_head, {0, p.k.rows}};
    const Range own{int(key), int(key) + 1};
    to = is_key ? KvPages(p.k, all).run(own) : KvPages(p.v, all).run(own);
    if (!is_key || !p.positions.present()) return;
    position_ = KvPages(p.positions, all).run(own).tokens;
    position_value_ = p.seen + token;
  }

  ATTNHEAD_INLINE void describe_query(const AppendParams& p, int64_t batch, int head, int query) {
    from = p.q.matrix(batch, head).slice_rows({query, query + 1});
    take_angles(p, held_tokens(p, batch, 0) + (p.queries_advance ? query : 0));
    if (fits) to.tokens = p.rotated_q.matrix(batch, head).slice_rows({query, query + 1});
  }

  ATTNHEAD_INLINE void take_angles(const AppendParams& p, int64_t position) {
    if (!p.cos.present()) return;
    fits = 0 <= position && position < p.cos.rows;
    if (!fits) return;
    const Range own{int(position), int(position) + 1};
    cos = p.cos.slice_rows(own), sin = p.sin.slice_rows(own);
  }

  ATTNHEAD_INLINE static bool lies_in_a_page(const Pages& pages, int64_t batch, int kv_head,
                                             int key) {
    if (!pages.table.present()) return true;
    const int64_t page = pages.table.matrix(batch, kv_head).integer(key / pages.size);
    return 0 <= page && page < pages.count;
  }

  Matrix position_;
  int position_value_ = 0;
};

// In int8, a token's largest element becomes 127 or -127. A NaN reaches its scale.
ATTNHEAD_INLINE float larger_size(float so_far, float x) {
  return x != x || fabsf(x) > so_far ? fabsf(x) : so_far;
}

ATTNHEAD_INLINE float int8_scale(float largest) {
  return largest / 127 < FLT_MIN ? FLT_MIN : largest / 127;
}

// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the lowest bits. Unlike a
// cast, it is defined for NaN.
ATTNHEAD_INLINE int8_t to_int8(float x, float scale) {
  const float shifted = x / scale + 12582912.f;
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  return int8_t(bits);
}

// The rest of the work, in small tasks: a KV head's new length, or a run of one head's `shown`.
struct AppendExtras {
  ATTNHEAD_INLINE static int64_t count(const AppendParams& p) {
    return p.new_k.batches * (p.new_lengths.heads + int64_t{p.shown.heads} * runs(p));
  }

  ATTNHEAD_INLINE static void run(const AppendParams& p, int64_t index) {
    const int64_t batch = index % p.new_k.batches;
    index /= p.new_k.batches;
    if (index < p.new_lengths.heads) {
      p.new_lengths.matrix(batch, index).at<int32_t>(0, 0) =
          held_tokens(p, batch, index) + p.new_k.rows;
      return;
    }
    index -= p.new_lengths.heads;
    const Range keys = tile_at(take_digit(index, runs(p)), kPageStep, p.shown.columns);
    write_shown(p, batch, index, keys);
  }

 private:
  ATTNHEAD_INLINE static int runs(const AppendParams& p) {
    return ceil_div(p.shown.columns, kPageStep);
  }

  // The new tokens' positions are not read, since other tasks are storing them.
  ATTNHEAD_INLINE static void write_shown(const AppendParams& p, int64_t batch, int head,
                                          Range keys) {
    const int kv_head = kv_head_of(p, head);
    const int held = clamp(held_tokens(p, batch, kv_head), 0, p.k.rows);
    const Matrix stored = KvPages(p.positions, {batch, kv_head, {0, held}}).run(keys).tokens;
    const Matrix mask = p.key_mask.matrix(batch, 0), shown = p.shown.matrix(batch, head);
    for (int key = keys.begin; key < keys.end; ++key) {
      const int position =
          key < held ? stored.at<int32_t>(key - keys.begin, 0) : p.seen + key - held;
      const bool exists = larger(p.earliest, 0) <= position && position < p.seen + p.new_k.rows;
      shown.at<uint8_t>(0, key) = exists && (!mask.present() || mask.at<uint8_t>(0, position));
    }
  }
};

}  // namespace attnhead

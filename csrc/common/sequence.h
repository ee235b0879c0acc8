// Where each sequence's rows lie, and which tile of them a task or a thread block owns.
#pragma once

#include "common/groups.h"

namespace attnhead {

// Whatever a span holds, the result lies inside the tensor.
ATTNHEAD_INLINE Range rows_of(const Tensor& tensor, const Tensor& spans, int64_t batch) {
  if (!spans.present()) return {0, tensor.rows};
  const Matrix span = spans.matrix(batch, 0);
  const int begin = clamp(span.integer(0), 0, tensor.rows);
  return {begin, clamp(span.integer(1), begin, tensor.rows)};
}

// Some rows of one head, as coordinates in a tensor.
struct Rows {
  int64_t batch;
  int head;
  Range range;

  ATTNHEAD_INLINE Matrix in(const Tensor& tensor) const {
    return tensor.matrix(batch, head).slice_rows(range);
  }
};

// One batch entry, or one sequence of a packed call. Its queries and keys are counted from 0.
struct Sequence {
  int64_t batch;
  Range query_rows, key_rows;

  Sequence() = default;

  // Only in pages has each KV head a length of its own.
  ATTNHEAD_INLINE Sequence(const Problem& p, int64_t batch, int kv_head = 0)
      : batch(batch),
        query_rows(rows_of(p.q, p.query_spans, batch)),
        key_rows(rows_of(p.k, p.key_spans, batch)) {
    if (p.kv_lengths.present()) {
      const int64_t length = p.kv_lengths.matrix(batch, kv_head).integer();
      key_rows.end = key_rows.begin + clamp(length, 0, keys());
    }
    if (p.kv_starts.present()) {
      key_rows.begin = clamp(p.kv_starts.matrix(batch, 0).integer(), key_rows.begin, key_rows.end);
    }
  }

  ATTNHEAD_INLINE int queries() const { return query_rows.size(); }
  ATTNHEAD_INLINE int keys() const { return key_rows.size(); }

  ATTNHEAD_INLINE Rows queries_of(int head) const { return {batch, head, query_rows}; }
  ATTNHEAD_INLINE Rows keys_of(int kv_head) const { return {batch, kv_head, key_rows}; }

  ATTNHEAD_INLINE Matrix per_query(const Tensor& tensor, int head) const {
    return queries_of(head).in(tensor);
  }
  // For the gradients of K and V. Their own tiles are found through KvRows.
  ATTNHEAD_INLINE Matrix per_key(const Tensor& tensor, int kv_head) const {
    return keys_of(kv_head).in(tensor);
  }
};

// A tile of one head's queries, or of one KV head's keys. `rows` may be short or empty.
struct Place {
  Sequence sequence;
  int head;
  Range rows;

  // For a tile of queries: its rows of a tensor that has one for each query.
  ATTNHEAD_INLINE Matrix per_query(const Tensor& tensor) const {
    return sequence.per_query(tensor, head).slice_rows(rows);
  }
};

// Numbers the tiles of q, or of a dense k. The host does not know a packed call's lengths, so
// sequence s gets the slots from (its first row / size + s) on. Those are always enough, and the
// rest idle.
class TileGrid {
 public:
  enum Of { kQueries, kKeys };

  ATTNHEAD_INLINE TileGrid(const Problem& p, Of side, int size) : p_(p), side_(side), size_(size) {}

  ATTNHEAD_INLINE int64_t count() const {
    return (spans().present() ? 1 : tensor().batches) * tensor().heads * slots();
  }

  template <typename Index>
  ATTNHEAD_INLINE Place operator[](Index index) const {
    int tile = take_digit(index, slots());
    const int head = take_digit(index, tensor().heads);
    if (spans().present()) {
      index = sequence_of_slot(tile);
      tile -= first_slot(index);
    }
    const Sequence sequence(p_, index, p_.is_paged() ? kv_head_of(p_, head) : 0);
    const int rows = side_ == kQueries ? sequence.queries() : sequence.keys();
    return {sequence, head, tile_at(clamp(tile, -1, rows / size_ + 1), size_, rows)};
  }

  // For each head.
  ATTNHEAD_INLINE int slots() const {
    return spans().present() ? tensor().rows / size_ + int(tensor().batches)
                             : ceil_div(tensor().rows, size_);
  }

 private:
  ATTNHEAD_INLINE const Tensor& tensor() const { return side_ == kQueries ? p_.q : p_.k; }
  ATTNHEAD_INLINE const Tensor& spans() const {
    return side_ == kQueries ? p_.query_spans : p_.key_spans;
  }

  ATTNHEAD_INLINE int first_slot(int sequence) const {
    return rows_of(tensor(), spans(), sequence).begin / size_ + sequence;
  }

  ATTNHEAD_INLINE int sequence_of_slot(int slot) const {
    Range candidates{0, int(tensor().batches)};
    while (candidates.size() > 1) {
      const int middle = (candidates.begin + candidates.end) / 2;
      candidates = first_slot(middle) <= slot ? Range{middle, candidates.end}
                                              : Range{candidates.begin, middle};
    }
    return candidates.begin;
  }

  const Problem& p_;
  const Of side_;
  const int size_;
};

}  // namespace attnhead

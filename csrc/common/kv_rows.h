// Finding a tile of K or V. Every kernel that addresses them by key asks here. TMA takes
// coordinates in place of addresses, so it gets the same `Rows` that this is made from.
#pragma once

#include "common/sequence.h"

namespace attnhead {

// Where a tile lies: in a run of evenly spaced rows, from one of them on.
struct KvTile {
  const Matrix& run;
  int first_row;
};

// K or V, for one KV head of one sequence, in kernels that take no pages.
class KvRows {
 public:
  ATTNHEAD_INLINE KvRows(const Tensor& tensor, const Sequence& sequence, int kv_head)
      : all_(sequence.keys_of(kv_head).in(tensor)) {}

  ATTNHEAD_INLINE int keys() const { return all_.rows; }
  ATTNHEAD_INLINE int dim() const { return all_.columns; }

  // The tile that starts at `key`. The result must not outlive this object.
  ATTNHEAD_INLINE KvTile find(int key) const { return {all_, key}; }

 private:
  Matrix all_;
};

// Some tokens that are evenly spaced in memory.
struct KvRun {
  Matrix tokens;  // [keys, dim]
  Matrix scales;  // for int8: [keys, 1]
};

// The same for kernels that do take pages. To them, a dense tensor is a single page.
class KvPages {
 public:
  ATTNHEAD_INLINE KvPages(const KvTensor& tensor, const Sequence& sequence, int kv_head)
      : KvPages(tensor, sequence.keys_of(kv_head)) {}

  ATTNHEAD_INLINE KvPages(const KvTensor& tensor, const Rows& keys)
      : first_{keys.in(tensor), tensor.pages.scales.matrix(keys.batch, keys.head)},
        table_(tensor.pages.table.matrix(keys.batch, keys.head)),
        count_(tensor.pages.count),
        size_(table_.present() ? tensor.pages.size : kMaxLength),
        stride_(tensor.pages.stride),
        scale_stride_(tensor.pages.scale_stride) {}

  ATTNHEAD_INLINE int keys() const { return first_.tokens.rows; }
  ATTNHEAD_INLINE int dim() const { return first_.tokens.columns; }
  ATTNHEAD_INLINE bool is_paged() const { return table_.present(); }

  // The first of these keys, and as many of the others as lie in its page. Keys that do not exist
  // are left out. Whatever the table holds, the result lies in a page.
  ATTNHEAD_INLINE KvRun run(Range some_keys) const {
    some_keys = some_keys.clipped({0, keys()});
    KvRun page = first_;
    if (is_paged() && !some_keys.empty()) {
      const int entry = unsigned(some_keys.begin) / unsigned(size_);
      const int number = clamp(table_.integer(entry), 0, count_ - 1);
      page.tokens.data += number * stride_, page.scales.data += number * scale_stride_;
      some_keys = {some_keys.begin - entry * size_, smaller(some_keys.end - entry * size_, size_)};
    }
    return {page.tokens.slice_rows(some_keys), page.scales.slice_rows(some_keys)};
  }

  // Whether the two read the same memory, within one call.
  ATTNHEAD_INLINE bool is_same_as(const KvPages& other) const {
    return first_.tokens.data == other.first_.tokens.data && keys() == other.keys() &&
           table_.data == other.table_.data && first_.scales.data == other.first_.scales.data;
  }

 private:
  KvRun first_;  // as if page 0 had all the keys
  Matrix table_;
  int count_, size_;
  int64_t stride_, scale_stride_;
};

}  // namespace attnhead

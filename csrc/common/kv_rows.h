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

// K or V, for one KV head of one sequence.
class KvRows {
 public:
  ATTNHEAD_INLINE KvRows(const Tensor& tensor, const Sequence& sequence, int kv_head)
      : all_(sequence.keys_of(kv_head).in(tensor)) {}

  ATTNHEAD_INLINE int keys() const { return all_.rows; }
  ATTNHEAD_INLINE int dim() const { return all_.columns; }

  // The tile that starts at `key`. The result must not outlive this object.
  ATTNHEAD_INLINE KvTile find(int key) const { return {all_, key}; }

  // [keys, dim], for keys that exist.
  ATTNHEAD_INLINE Matrix tile(Range some_keys) const {
    const KvTile found = find(some_keys.begin);
    return found.run.slice_rows({found.first_row, found.first_row + some_keys.size()});
  }

 private:
  Matrix all_;
};

}  // namespace attnhead

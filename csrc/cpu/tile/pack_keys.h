// Copies tokens of K or V into a tile, wherever they lie.
#pragma once

#include "cpu/tile/pack.h"

namespace attnhead::cpu {
namespace {

// Returns `room` as [keys, dim], with int8 elements scaled.
template <typename A>
Tile<A> pack_keys(const KvPages& all, Range keys, Tile<A> room) {
  room.rows = keys.size(), room.columns = all.dim();
  for (int row = 0; row < room.rows;) {
    const KvRun run = all.run({keys.begin + row, keys.end});
    const Tile<A> part = room.slice_rows({row, row + run.tokens.rows});
    row += part.rows;
    if (!run.scales.present()) {
      pack(run.tokens, part);
      continue;
    }
    for (int i = 0; i < part.rows; ++i) {
      const A scale = run.scales.at<float>(i, 0);
      along_rows<A, 1>(run.tokens.slice_rows({i, i + 1}), part.single_row(i),
                       [=](Vector<A>& x, Run own) { x = scale * load<A, Int8<A>>(own); });
    }
  }
  return room;
}

}  // namespace
}  // namespace attnhead::cpu

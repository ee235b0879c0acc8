// How threads share the fused backward pass without locks, atomics or copies of the gradients.
//
// A task owns one KV head of one batch entry, or all of those that share a bias with a gradient.
// When such tasks are too few, the query tiles and the key tiles of each are both divided among
// several splits. In round r, a task takes query split i with key split (i + r) % splits, so no two
// tasks of a round add to the same queries or keys, and every sum has a fixed order.
#pragma once

#include "cpu/fused/scores.h"

namespace attnhead::cpu {
namespace {

constexpr int kBackwardQueryTile = 128;

struct BackwardRound {
  int64_t batches_each;
  int kv_heads_each;
  int splits, index = 0;

  BackwardRound(const AttentionBackwardParams& p, int threads)
      : batches_each(p.grad_mask.present() && p.grad_mask.batch_stride == 0 ? p.k.batches : 1),
        kv_heads_each(p.grad_mask.present() && p.grad_mask.head_stride == 0 ? p.k.heads : 1) {
    const int64_t query_tiles = int64_t{group_size(p)} * ceil_div(p.q.rows, kBackwardQueryTile);
    const int64_t key_tiles = ceil_div(p.k.rows, kKeyTile);
    // One of a packed call's sequences may be most of the work.
    const int64_t even_owners = p.query_spans.present() ? p.k.heads : owners(p);
    splits = fewest_good_splits(even_owners, threads, std::min(query_tiles, key_tiles));
  }

  int64_t owners(const Problem& p) const {
    return p.k.batches / batches_each * (p.k.heads / kv_heads_each);
  }

  // Tiles go to the splits in the order 0, 1, ..., 1, 0, which evens out causal work.
  int split_of(int64_t tile) const {
    const int turn = tile % (2 * splits);
    return turn < splits ? turn : 2 * splits - 1 - turn;
  }

  int key_split(int query_split) const { return (query_split + index) % splits; }

 private:
  // The fewest splits, up to `most`, that keep the threads nearly as busy as any number does.
  static int fewest_good_splits(int64_t owners, int threads, int64_t most) {
    int best = 1;
    double best_use = 0;
    for (int splits = 1; splits <= std::min<int64_t>(threads, most); ++splits) {
      const int64_t tasks = owners * splits;
      const double use = double(tasks) / round_up<int64_t>(tasks, threads);
      if (use > 1.1 * best_use) best = splits, best_use = use;
    }
    return best;
  }
};

}  // namespace
}  // namespace attnhead::cpu

// How threads share the fused backward pass without locks, atomics or copies of the gradients.
//
// A task owns one KV head. When those are too few, each head's query tiles and key tiles are both
// dealt into `shares` hands. In round r, a task takes query hand i with key hand (i + r) % shares,
// so no two tasks of a round add to the same rows, and every sum has a fixed order.
#pragma once

#include "common/params.h"

namespace attnhead::cpu {
namespace {

struct BackwardRound {
  int shares, index;

  // Tiles are dealt back and forth, which evens out causal work.
  int hand_of(int64_t tile) const {
    const int turn = tile % (2 * shares);
    return turn < shares ? turn : 2 * shares - 1 - turn;
  }

  int key_hand(int query_hand) const { return (query_hand + index) % shares; }
};

// The fewest shares, up to `most`, that keep the threads nearly as busy as any number does.
inline int backward_shares(int64_t kv_heads, int threads, int64_t most) {
  int best = 1;
  double best_use = 0;
  for (int shares = 1; shares <= std::min<int64_t>(threads, most); ++shares) {
    const int64_t tasks = kv_heads * shares;
    const double use = double(tasks) / round_up<int64_t>(tasks, threads);
    if (use > 1.1 * best_use) best = shares, best_use = use;
  }
  return best;
}

}  // namespace
}  // namespace attnhead::cpu

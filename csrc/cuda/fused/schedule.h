// How a fused launch's work is cut into tasks, and in which order they start. Free of CUDA headers.
//
// A task of forward is one tile of a head's queries. One of backward is one tile of a KV head's
// keys, with all the heads of its group or, where that leaves too few tasks, with a split of them.
// For a fixed order of additions, a task takes a whole split of the key tiles, one after another.
// Splits that share a copy of dQ's sums take the tiles of queries in turn, over several launches.
#pragma once

#include <algorithm>

#include "common/head.h"
#include "cuda/backend.h"

namespace attnhead::cuda {

// One tile of a task.
struct Assignment {
  Place place;
  Range heads;  // of the queries
  // Where its gradients are added, when the splits have copies of the sums. Otherwise 0.
  int q_copy, kv_copy;
  int first_query;  // backward takes the tiles from there on, Schedule::query_step apart
  unsigned index;   // among the task's tiles
  bool ends_task;
};

// Heads start in groups. Within a group, the tiles that a causal limit makes longest go first: the
// last of the queries, or the first of the keys.
struct Schedule {
  TileGrid::Of side;
  int tile_queries, tile_keys;
  Splits splits;
  unsigned slots;  // the tiles of a head
  unsigned lanes;  // the tasks that those are dealt out to
  unsigned heads;  // of all batch entries; each split of a KV head's group counts as one
  unsigned group;  // of those heads
  int query_step;
  unsigned round = 0;  // of splits.rounds

  // `concurrent` blocks run at once. A group has at least twice that many tasks, so that the
  // shorter ones can fill the time that its longest takes, and at least `cached_heads`.
  Schedule(const Problem& p, TileGrid::Of side, int tile_queries, int tile_keys, int concurrent,
           Splits splits = {}, int64_t cached_heads = 1)
      : side(side), tile_queries(tile_queries), tile_keys(tile_keys), splits(splits) {
    require_grid(grid(p).count() * splits.heads);
    query_step = splits.rounds * tile_queries;
    slots = std::max(grid(p).slots(), 1);
    lanes = splits.keys > 0 ? std::min<unsigned>(splits.keys, slots) : slots;
    heads = grid(p).count() / slots * splits.heads;
    const int64_t filling_heads = ceil_div<int64_t>(2 * concurrent, lanes);
    group = std::clamp<int64_t>(std::max(cached_heads, filling_heads), 1, std::max(heads, 1u));
  }

  ATTNHEAD_INLINE unsigned tasks() const { return heads * lanes; }

  // The tile number `index` of the task that starts as number `turn`. Each field is written as
  // soon as it is known, because Hopper's planner has no registers to hold them all.
  ATTNHEAD_INLINE void assign(Assignment& work, const Problem& p, unsigned turn,
                              unsigned index = 0) const {
    // A short group goes first, where later tasks fill the gaps that it leaves.
    const unsigned short_group = heads % group, short_tasks = short_group * lanes;
    const bool is_in_short = turn < short_tasks;
    const unsigned first_head =
        is_in_short ? 0 : short_group + (turn - short_tasks) / (group * lanes) * group;
    unsigned lane = turn - first_head * lanes;
    unsigned head = first_head + take_digit(lane, is_in_short ? short_group : group);

    const bool is_forward = side == TileGrid::kQueries, has_copies = splits.keys > 0;
    const int split = take_digit(head, splits.heads);
    work.index = index, work.ends_task = slot_of(lane, index + 1) >= slots;
    work.q_copy = has_copies ? lane / splits.rounds : 0, work.kv_copy = has_copies ? split : 0;
    work.first_query = (lane + round) % splits.rounds * tile_queries;

    const unsigned slot = slot_of(lane, index);
    work.place = grid(p)[head * slots + (is_forward ? slots - 1 - slot : slot)];
    const int members = is_forward ? 1 : p.largest_group / splits.heads;
    const int first = (work.place.head * splits.heads + split) * members;
    work.heads = {first, first + members};
  }

  ATTNHEAD_INLINE Assignment assigned(const Problem& p, unsigned turn, unsigned index = 0) const {
    Assignment work;
    assign(work, p, turn, index);
    return work;
  }

 private:
  ATTNHEAD_INLINE TileGrid grid(const Problem& p) const {
    return {p, side, side == TileGrid::kQueries ? tile_queries : tile_keys};
  }

  // Tiles go to the lanes in the order 0, 1, ..., 1, 0, which evens out causal work.
  ATTNHEAD_INLINE unsigned slot_of(unsigned lane, unsigned index) const {
    return index * lanes + (index % 2 ? lanes - 1 - lane : lane);
  }
};

// What a fused kernel is launched with.
template <typename Params>
struct Scheduled {
  Schedule schedule;
  Params p;
};

}  // namespace attnhead::cuda

// What each task of a fused launch has to do, from the launch's own Schedule.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "cuda/fused/schedule.h"
#include "fault.h"

namespace emulator {

struct TaskSteps {
  int tile_queries, tile_keys;
  std::vector<std::vector<int>> tasks;  // in the order that they start: each tile's iterations
};

// `parameters` are a fused kernel's. Any tensors of masks or lengths in them must still be alive.
inline TaskSteps task_steps(const std::string& parameters) {
  using namespace attnhead;
  using Launch = cuda::Scheduled<Problem>;  // which every such kernel's parameters start with
  alignas(Launch) char bytes[sizeof(Launch)];
  if (parameters.size() < sizeof bytes) fail("this is no fused kernel's launch");
  std::memcpy(bytes, parameters.data(), sizeof bytes);
  const auto& [schedule, p] = reinterpret_cast<const Launch&>(bytes);
  const bool walks_keys = schedule.side == TileGrid::kQueries;
  const int size = walks_keys ? schedule.tile_keys : schedule.tile_queries;

  const int step = walks_keys ? size : schedule.query_step;

  const auto steps_of = [&](const cuda::Assignment& work) {
    int steps = 0;
    for (int head = work.heads.begin; head < work.heads.end; ++head) {
      const LiveTiles live(p, work.place.sequence, {head, head + 1});
      const auto next = [&](int from) {
        return walks_keys ? live.next_keys(work.place.rows, from, size, size)
                          : live.next_queries(work.place.rows, from, size, step);
      };
      for (int at = next(work.first_query); at != LiveTiles::kNone; at = next(at + step)) ++steps;
    }
    return steps;
  };
  TaskSteps found{schedule.tile_queries, schedule.tile_keys, {}};
  for (unsigned turn = 0; turn < schedule.tasks(); ++turn) {
    std::vector<int>& tiles = found.tasks.emplace_back();
    for (unsigned index = 0, more = true; more; ++index) {
      const cuda::Assignment work = schedule.assigned(p, turn, index);
      if (!work.place.rows.empty()) tiles.push_back(steps_of(work));
      more = !work.ends_task;
    }
  }
  return found;
}

}  // namespace emulator

// Sharing tasks among OpenMP threads, which are torch's own once torch is imported.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace attnhead::cpu {

// Hands out 0, 1, ..., count - 1, each to whichever thread asks next.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  bool take(int64_t& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_{0};
};

// Calls `worker` on up to `threads` threads, and rethrows what any of them throws.
void run_workers(int threads, int64_t tasks, const std::function<void(TaskQueue&)>& worker);

}  // namespace attnhead::cpu

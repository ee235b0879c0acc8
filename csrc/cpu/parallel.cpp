#include "cpu/parallel.h"

#include <algorithm>
#include <exception>
#include <vector>

namespace attnhead::cpu {

bool TaskQueue::take(int64_t& task) {
  for (; used_up_ < run_count_; ++used_up_) {
    Run& run = runs_[(own_ + used_up_) % run_count_];
    task = run.next.fetch_add(1, std::memory_order_relaxed);
    if (task < run.end) return true;
  }
  return false;
}

void run_workers(int threads, int64_t tasks, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  const int run_count = std::min<int64_t>(threads, tasks);
  if (run_count == 1) {
    TaskQueue::Run all{0, tasks};
    TaskQueue queue(&all, 1, 0);
    return worker(queue);
  }
  std::vector<TaskQueue::Run> runs(run_count);
  for (int i = 0; i < run_count; ++i) {
    runs[i].next = i == 0 ? 0 : runs[i - 1].end;
    runs[i].end = runs[i].next + (tasks + i) / run_count;
  }

  // The team keeps torch's size even for few tasks: libgomp ends and restarts threads when the
  // size changes. The extra threads allocate nothing.
  std::atomic<int> started{0};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    if (const int own = started++; own < run_count) {
      TaskQueue queue(runs.data(), run_count, own);
      worker(queue);
    }
  } catch (...) {
#pragma omp critical(attnhead_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace attnhead::cpu

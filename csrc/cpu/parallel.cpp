#include "cpu/parallel.h"

#include <exception>

namespace attnhead::cpu {

void run_workers(int threads, int64_t tasks, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  TaskQueue queue(tasks);
  if (threads == 1 || tasks == 1) return worker(queue);

  // The team keeps torch's size even for few tasks: libgomp ends and restarts threads when the
  // size changes. The extra threads allocate nothing.
  std::atomic<int64_t> started{0};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    if (started++ < tasks) worker(queue);
  } catch (...) {
#pragma omp critical(attnhead_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace attnhead::cpu

// Sharing tasks among OpenMP threads, which are torch's own once torch is imported.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace attnhead::cpu {

// One thread's way through the tasks 0 to count - 1. Each thread has a run of neighbouring tasks,
// which share memory and can be prefetched. When that is used up, it helps with the others' runs.
class TaskQueue {
 public:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  TaskQueue(Run* runs, int run_count, int own) : runs_(runs), run_count_(run_count), own_(own) {}

  bool take(int64_t& task);

 private:
  Run* const runs_;
  const int run_count_, own_;
  int used_up_ = 0;
};

// While this lives, the thread rounds subnormal results to zero. x86 is very slow over them, and a
// head that attends sharply has many such weights.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

// Throws if the user wants the call to end. The binding sets it, and it is asked only on the thread
// that called `run_workers`, a few times a second.
extern void (*throw_if_interrupted)();

// Ends the calling worker if another has failed, or the user has interrupted them. Taking a task
// does this, and a task that may be long calls it between its parts.
void end_if_stopped();

// Calls `worker` on up to `threads` threads, and rethrows what any of them throws.
void run_workers(int threads, int64_t tasks, const std::function<void(TaskQueue&)>& worker);

}  // namespace attnhead::cpu

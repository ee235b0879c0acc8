#include "cpu/parallel.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

namespace attnhead::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The threads of one call.
struct Team {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> helpers{0}, busy{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;  // the first

  bool is_caller() const { return std::this_thread::get_id() == caller; }

  template <typename Work>
  void take_part(Work work);
};

struct Stopped {};
thread_local Team* own_team = nullptr;
thread_local Clock::time_point next_check;

template <typename Work>
void Team::take_part(Work work) {
  Team* const outer = std::exchange(own_team, this);  // a signal's handler may call us again
  try {
    work();
  } catch (...) {
    if (!has_failed.exchange(true)) failure = std::current_exception();
  }
  own_team = outer;
}

// Only the caller hears of an interruption, so it must not wait at OpenMP's barrier.
void await_helpers(const Team& team) {
  for (const auto start = Clock::now(); team.busy > 0; end_if_stopped()) {
    Clock::now() - start < 10ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
  }
}

void run_in_parallel(Team& team, int threads, int run_count, int64_t tasks,
                     const std::function<void(TaskQueue&)>& worker) {
  std::vector<TaskQueue::Run> runs(run_count);
  for (int i = 0; i < run_count; ++i) {
    runs[i].next = i == 0 ? 0 : runs[i - 1].end;
    runs[i].end = runs[i].next + (tasks + i) / run_count;
  }
  // The team keeps torch's size even for few tasks: libgomp ends and restarts threads when the
  // size changes. The extra threads allocate nothing.
#pragma omp parallel num_threads(threads)
  if (const int own = team.is_caller() ? 0 : ++team.helpers; own < run_count) {
    TaskQueue queue(runs.data(), run_count, own);
    ++team.busy;
    team.take_part([&] { worker(queue); });
    --team.busy;
    if (own == 0) team.take_part([&] { await_helpers(team); });
  }
}

}  // namespace

void (*throw_if_interrupted)() = [] {};

void end_if_stopped() {
  if (own_team->has_failed.load(std::memory_order_relaxed)) throw Stopped{};
  if (!own_team->is_caller() || Clock::now() < next_check) return;
  next_check = Clock::now() + 200ms;
  throw_if_interrupted();
}

bool TaskQueue::take(int64_t& task) {
  end_if_stopped();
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
  Team team;
  if (run_count == 1) {
    TaskQueue::Run all{0, tasks};
    TaskQueue queue(&all, 1, 0);
    team.take_part([&] { worker(queue); });
  } else {
    run_in_parallel(team, threads, run_count, tasks, worker);
  }
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace attnhead::cpu

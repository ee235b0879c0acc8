#include "bindings/batches.h"

#include <algorithm>

namespace attnhead::bindings {
namespace {

using Arguments = std::vector<Argument>;

// A run of merged dimensions steps by the strides of its innermost one.
struct Run {
  int64_t size;
  int innermost;
};

int64_t broadcast_size(const Arguments& arguments, int dim) {
  int64_t size = 1;
  for (const Argument& argument : arguments) {
    const int64_t own = argument.batch_size(dim);
    argument.require(own == 1 || size == 1 || own == size, "have a batch shape that broadcasts");
    if (own != 1) size = own;
  }
  return size;
}

std::vector<Run> merged_dimensions(const Arguments& arguments) {
  int dims = 0;
  for (const Argument& argument : arguments) dims = std::max(dims, argument.batch_dims());
  std::vector<Run> runs;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = broadcast_size(arguments, dim);
    if (size == 1) continue;
    const auto continues_run = [&](const Argument& x) {
      return x.batch_stride(dim) == x.batch_stride(runs.back().innermost) * runs.back().size;
    };
    if (!runs.empty() && std::all_of(arguments.begin(), arguments.end(), continues_run)) {
      runs.back().size *= size;
    } else {
      runs.push_back({size, dim});
    }
  }
  return runs;
}

void walk(const Arguments& arguments, const Run* run, const Run* end,
          const std::function<void()>& launch) {
  if (run == end) return launch();
  const auto advance = [&](int64_t steps) {
    for (const Argument& x : arguments) x.tensor.data += steps * x.batch_stride(run->innermost);
  };
  for (int64_t index = 0; index < run->size; ++index, advance(1)) {
    walk(arguments, run + 1, end, launch);
  }
  advance(-run->size);
}

}  // namespace

void for_each_batch_slice(const Arguments& arguments, const std::function<void()>& launch) {
  std::vector<Run> runs = merged_dimensions(arguments);
  if (std::any_of(runs.begin(), runs.end(), [](Run run) { return run.size == 0; })) return;
  if (!runs.empty()) {
    const auto longest =
        std::max_element(runs.begin(), runs.end(), [](Run a, Run b) { return a.size < b.size; });
    for (const Argument& argument : arguments) {
      argument.tensor.batches = longest->size;
      argument.tensor.batch_stride = argument.batch_stride(longest->innermost);
    }
    runs.erase(longest);
  }
  walk(arguments, runs.data(), runs.data() + runs.size(), launch);
}

}  // namespace attnhead::bindings

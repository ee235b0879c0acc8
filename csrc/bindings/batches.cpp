#include "bindings/batches.h"

#include <algorithm>

namespace attnhead::bindings {
namespace {

using Arguments = std::vector<const Argument*>;

// A run of merged dimensions steps by the strides of its innermost one.
struct Run {
  int64_t size;
  size_t innermost;
};

std::vector<Run> merged_dimensions(const Arguments& arguments) {
  const std::vector<int64_t>& shape = arguments.front()->batch_shape;
  std::vector<Run> runs;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    const auto continues_run = [&](const Argument* argument) {
      const std::vector<int64_t>& strides = argument->batch_strides;
      return strides[runs.back().innermost] == strides[dim] * shape[dim];
    };
    if (!runs.empty() && std::all_of(arguments.begin(), arguments.end(), continues_run)) {
      runs.back() = {runs.back().size * shape[dim], dim};
    } else {
      runs.push_back({shape[dim], dim});
    }
  }
  return runs;
}

void walk(const Arguments& arguments, const Run* run, const Run* end,
          const std::function<void()>& launch) {
  if (run == end) return launch();
  const auto advance = [&](int64_t steps) {
    for (const Argument* argument : arguments) {
      argument->tensor.data += steps * argument->batch_strides[run->innermost];
    }
  };
  for (int64_t index = 0; index < run->size; ++index, advance(1)) {
    walk(arguments, run + 1, end, launch);
  }
  advance(-run->size);
}

}  // namespace

void for_each_batch_slice(const Arguments& arguments, const std::function<void()>& launch) {
  const std::vector<int64_t>& shape = arguments.front()->batch_shape;
  for (const Argument* argument : arguments) {
    argument->require(argument->batch_shape == shape, "have the other arguments' batch shape");
  }
  if (std::count(shape.begin(), shape.end(), 0)) return;

  std::vector<Run> runs = merged_dimensions(arguments);
  if (!runs.empty()) {
    const auto longest =
        std::max_element(runs.begin(), runs.end(), [](Run a, Run b) { return a.size < b.size; });
    for (const Argument* argument : arguments) {
      argument->tensor.batches = longest->size;
      argument->tensor.batch_stride = argument->batch_strides[longest->innermost];
    }
    runs.erase(longest);
  }
  walk(arguments, runs.data(), runs.data() + runs.size(), launch);
}

}  // namespace attnhead::bindings

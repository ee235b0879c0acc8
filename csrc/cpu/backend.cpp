#include "cpu/backend.h"

#include <algorithm>
#include <stdexcept>

#include "common/append.h"

namespace attnhead::cpu {
namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef __x86_64__
    // Every processor with AVX2 and FMA also has the F16C conversions.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        found.push_back({"avx512", &kAvx512Kernels});
        // Only on AMD's has the bfloat16 dot product been measured to beat float32's multiply-add.
        if (__builtin_cpu_supports("avx512bf16")) {
          const auto place = __builtin_cpu_is("amd") ? found.begin() : found.end();
          found.insert(place, {"avx512bf16", &kAvx512Bf16Kernels});
        }
      }
      found.push_back({"avx2", &kAvx2Kernels});
    }
#endif
    found.push_back({"portable", &kPortableKernels});
    return found;
  }();
  return sets;
}

const Kernels& kernels_for(const std::string& name) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return *set.kernels;
  }
  throw std::invalid_argument("this processor does not run the instruction set '" + name + "'");
}

void require_up_to(int64_t most, const char* name, int64_t value, const char* why) {
  if (0 <= value && value <= most) return;
  throw std::invalid_argument(std::string(name) + " holds " + std::to_string(value) +
                              ", and must be from 0 to " + std::to_string(most) + why);
}

void require_pages_for(const Pages& pages, int64_t batch, int kv_head, int64_t length) {
  const Matrix table = pages.table.matrix(batch, kv_head);
  require_up_to(int64_t{table.rows} * pages.size, "kv_lengths", length,
                ", the tokens that a row of page_table covers");
  for (int entry = 0; int64_t{entry} * pages.size < length; ++entry) {
    require_up_to(pages.count - 1, "page_table", table.integer(entry), ", the last page");
  }
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

void require_valid_pages(const Problem& p) {
  if (!p.is_paged()) return;
  const Pages& pages = p.k.pages;
  const bool are_shared = pages.table.head_stride == 0 && p.kv_lengths.head_stride == 0;
  for (int64_t batch = 0; batch < p.q.batches; ++batch) {
    for (int kv_head = 0; kv_head < (are_shared ? 1 : p.k.heads); ++kv_head) {
      require_pages_for(pages, batch, kv_head, p.kv_lengths.matrix(batch, kv_head).integer());
    }
  }
}

// Before anything is written, and with all that the attention which follows would refuse.
void require_room(const AppendParams& p) {
  const bool are_shared = p.k.pages.table.head_stride == 0 && p.lengths.head_stride == 0;
  for (int64_t batch = 0; batch < p.new_k.batches; ++batch) {
    for (int kv_head = 0; kv_head < (are_shared && !p.steps.present() ? 1 : p.k.heads); ++kv_head) {
      int64_t added = p.steps.present() ? 0 : p.new_k.rows;
      for (int token = 0; token < p.steps.rows; ++token) {
        added = std::max(added, p.steps.matrix(batch, kv_head).integer(token) + 1);
      }
      const int64_t held = held_tokens(p, batch, kv_head);
      require_up_to(p.k.rows - added, "the cache's length", held, ", to fit the new tokens");
      if (p.k.pages.table.present()) require_pages_for(p.k.pages, batch, kv_head, held + added);
      if (!p.cos.present()) continue;
      const int64_t turned = std::max<int64_t>(added, p.queries_advance ? p.q.rows : 1);
      require_up_to(p.cos.rows - turned, "the cache's length", held, ", to have rotary angles");
    }
  }
}

Backend::Backend(const std::string& instruction_set, int threads)
    : kernels_(kernels_for(instruction_set)), threads_(std::max(threads, 1)) {}

}  // namespace attnhead::cpu

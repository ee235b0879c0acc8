#include "cpu/backend.h"

#include <algorithm>
#include <stdexcept>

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

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

Backend::Backend(const std::string& instruction_set, int threads)
    : kernels_(kernels_for(instruction_set)), threads_(std::max(threads, 1)) {}

}  // namespace attnhead::cpu

#include <pybind11/stl.h>

#include "bindings/backend_class.h"
#include "bindings/quick_checks.h"

// JSON, which setup.py writes: what this build has, or why it has no CUDA kernels.
constexpr const char* kBuildRecord =
#include "build_record.inc"
    ;

PYBIND11_MODULE(_C, module) {
  module.attr("build_record") = kBuildRecord;
  module.attr("max_length") = attnhead::kMaxLength;
  module.attr("max_head_dim") = attnhead::kMaxHeadDim;
  module.attr("most_decoded_queries") = attnhead::kMostDecodedQueries;
  using namespace attnhead::bindings;
  module.def("are_canonical", &are_canonical);
  module.def("survey", &survey);
  module.def("is_chunked", [](Handle tensor) { return is_chunked(describe(tensor)); });
  module.def("suits_tma", [](Handle tensor) { return suits_tma(describe(tensor)); });
  bind_cpu(module);
#ifdef ATTNHEAD_WITH_CUDA
  bind_cuda(module);
#endif
}

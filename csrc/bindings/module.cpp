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
  module.attr("mask_cell") = pybind11::make_tuple(attnhead::kCellQueries, attnhead::kCellKeys);
  module.def("are_canonical", &attnhead::bindings::are_canonical);
  module.def("survey", &attnhead::bindings::survey);
  attnhead::bindings::bind_cpu(module);
#ifdef ATTNHEAD_WITH_CUDA
  attnhead::bindings::bind_cuda(module);
#endif
}

#include "bindings/calls.h"

PYBIND11_MODULE(_C, module) {
  module.attr("max_length") = attnhead::kMaxLength;
  module.attr("max_head_dim") = attnhead::kMaxHeadDim;
  attnhead::bindings::bind_cpu(module);
#ifdef ATTNHEAD_WITH_CUDA
  attnhead::bindings::bind_cuda(module);
#endif
}

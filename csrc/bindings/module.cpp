#include "bindings/backend_class.h"

PYBIND11_MODULE(_C, module) {
  module.attr("max_length") = attnhead::kMaxLength;
  module.attr("max_head_dim") = attnhead::kMaxHeadDim;
  module.attr("mask_cell") = pybind11::make_tuple(attnhead::kCellQueries, attnhead::kCellKeys);
  attnhead::bindings::bind_cpu(module);
#ifdef ATTNHEAD_WITH_CUDA
  attnhead::bindings::bind_cuda(module);
#endif
}

#include <pybind11/stl.h>

#include "bindings/calls.h"
#include "cuda/backend.h"

namespace attnhead::bindings {

template <>
bool runs_on(const cuda::Backend& backend, DLDevice device) {
  return device.device_type == kDLCUDA && device.device_id == backend.device();
}

void bind_cuda(pybind11::module_& module) {
  bind_backend<cuda::Backend>(module, "Cuda")
      .def(pybind11::init<int, uintptr_t>())
      .def("has_tensor_cores", &cuda::Backend::has_tensor_cores)
      .def_static("workspace_shape", &cuda::Backend::workspace_shape)
      .def_readonly_static("max_fused_dim", &cuda::kMaxFusedDim);
}

}  // namespace attnhead::bindings

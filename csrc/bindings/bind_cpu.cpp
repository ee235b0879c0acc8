#include <pybind11/stl.h>

#include "bindings/backend_class.h"
#include "cpu/backend.h"

namespace attnhead::bindings {

template <>
bool runs_on(const cpu::Backend&, DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
}

void bind_cpu(pybind11::module_& module) {
  bind_backend<cpu::Backend>(module, "Cpu")
      .def(pybind11::init<const std::string&, int>())
      .def_static("instruction_sets", &cpu::instruction_sets);
}

}  // namespace attnhead::bindings

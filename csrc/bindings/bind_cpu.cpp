#include <pybind11/stl.h>

#include "bindings/backend_class.h"
#include "cpu/backend.h"

namespace attnhead::bindings {

template <>
bool runs_on(const cpu::Backend&, DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
}

namespace {

// The CPU's kernels take every dtype and layout.
struct Route {
  using Backend = cpu::Backend;

  static bool takes(const WholeCall<Route>&) { return true; }
  static void launch_fused(WholeCall<Route>& call) { call.launch<AttentionParams>(); }
};

}  // namespace

void bind_cpu(pybind11::module_& module) {
  bind_backend<Route>(module, "Cpu")
      .def(pybind11::init<const std::string&, int>())
      .def_static("instruction_sets", &cpu::instruction_sets);
}

}  // namespace attnhead::bindings

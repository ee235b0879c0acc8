// The Python module: the package's own CUDA bindings, and the tests' controls.
#include <pybind11/stl.h>

#include "bindings/calls.h"
#include "machine/global_memory.h"
#include "runtime/device.h"

namespace emulator {
namespace {

namespace py = pybind11;

Span span_of(const DLTensor& tensor) {
  const uint64_t begin = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
  uint64_t elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 0) return {begin, begin};
    elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return {begin, begin + elements * tensor.dtype.bits / 8};
}

// A host tensor under a GPU's label. Kernels may touch its memory for as long as this lives.
struct Disguise : DLManagedTensor {
  py::capsule original;
  GlobalMemory::Handle memory;
};

py::capsule on_device(const py::capsule& original, int device) {
  const DLManagedTensor& source = *original.get_pointer<DLManagedTensor>();
  auto* disguise = new Disguise{source, original, global_memory().add(span_of(source.dl_tensor))};
  disguise->dl_tensor.device = {kDLCUDA, device};
  return py::capsule(static_cast<DLManagedTensor*>(disguise), "dltensor", [](void* pointer) {
    auto* disguise = static_cast<Disguise*>(static_cast<DLManagedTensor*>(pointer));
    global_memory().remove(disguise->memory);
    delete disguise;
  });
}

// Runs PTX from another compiler. `arguments` holds each parameter's bytes.
void launch_ptx(const std::string& ptx, int device, Index3 grid, unsigned threads,
                size_t shared_bytes, const std::vector<std::string>& arguments) {
  const Program program = decode(parse_kernel(ptx));
  const std::vector<Parameter>& parameters = program.syntax.parameters;
  if (arguments.size() != parameters.size())
    fail("the kernel takes ", parameters.size(), " arguments");
  std::vector<const void*> pointers;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].size() != parameters[i].size) fail("argument ", i, " has the wrong size");
    pointers.push_back(arguments[i].data());
  }
  const Launch launch{grid, threads, shared_bytes, pack_parameters(program.syntax, pointers.data()),
                      runtime().order};
  kDevices[device].check_limits(program.syntax, launch);
  run_grid(program, launch);
}

std::map<std::string, std::string> kernel_ptx(int device) {
  std::map<std::string, std::string> texts;
  for (const auto& [function, kernel] : runtime().kernels)
    texts[kernel.name] = kernel.ptx_on(kDevices[device]);
  return texts;
}

int device_number(int architecture) {
  for (const Device& device : kDevices) {
    if (device.architecture == architecture) return &device - kDevices;
  }
  fail("the emulator cannot pose as sm_", architecture);
}

}  // namespace

PYBIND11_MODULE(_emulated, module) {
  attnhead::bindings::bind_cuda(module);
  py::enum_<Order>(module, "Order")
      .value("forward", Order::kForward)
      .value("reverse", Order::kReverse)
      .value("random", Order::kRandom);
  module.def("device_number", device_number);
  module.def("on_device", on_device);
  module.def("launch_ptx", launch_ptx);
  module.def("kernel_ptx", kernel_ptx);
  module.def("set_order", [](Order order) { runtime().order = order; });
  module.def("replace_ptx", [](std::map<std::string, std::string> texts) {
    runtime().replaced_ptx = std::move(texts);
  });
  module.def("take_launched", [] { return std::exchange(runtime().launched, {}); });
}

}  // namespace emulator

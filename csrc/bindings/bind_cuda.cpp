#include <pybind11/stl.h>

#include "bindings/backend_class.h"
#include "bindings/cuda_block_calls.h"

namespace attnhead::bindings {

template <>
bool runs_on(const cuda::Backend& backend, DLDevice device) {
  return device.device_type == kDLCUDA && device.device_id == backend.device();
}

void bind_cuda(pybind11::module_& module) {
  auto cuda_class = bind_backend<cuda::Backend>(module, "Cuda");
  pybind11::enum_<LiveCells>(cuda_class, "LiveCells", pybind11::module_local())
      .value("of_out", LiveCells::kOfOut)
      .value("of_left", LiveCells::kOfLeft)
      .value("of_left_transposed", LiveCells::kOfLeftTransposed);
  cuda_class.def(pybind11::init<int, uintptr_t>())
      .def("summarize_mask",
           [](const cuda::Backend& backend, Handle mask, Handle summary) {
             summarize(backend, describe(mask), describe(summary));
           })
      .def("hopper_attention", &attention<cuda::Backend, cuda::OnHopper<AttentionParams>>)
      .def("hopper_attention_backward",
           &attention_backward<cuda::Backend, cuda::OnHopper<AttentionBackwardParams>>)
      .def("decode_rows", &decode<cuda::Backend, cuda::WithoutTensorCores<DecodeParams>>)
      .def("live_product", &live_product)
      .def("find_live_cells", &find_live_cells)
      .def("block_weights", &block_weights)
      .def("block_statistics", &block_statistics)
      .def("block_gradients", &block_gradients)
      .def("has_tensor_cores", &cuda::Backend::has_tensor_cores)
      .def("has_warpgroups", &cuda::Backend::has_warpgroups)
      .def("multiprocessors", &cuda::Backend::multiprocessors)
      .def("backward_key_tile", &cuda::Backend::backward_key_tile)
      .def_static("sums_shape", &cuda::Backend::sums_shape)
      .def_readonly_static("max_fused_row_bytes", &cuda::kMaxFusedRowBytes)
      .def_readonly_static("live_cell", &kLiveCell);
}

}  // namespace attnhead::bindings

#include "bindings/buffer.h"

#include <algorithm>
#include <stdexcept>

namespace attnhead::bindings {

namespace py = pybind11;

Sizes::Sizes(const int64_t* first, int count) : count_(count) {
  if (count > int(sizes_.size())) throw std::invalid_argument("a tensor has over 64 dimensions");
  std::copy_n(first, count, sizes_.begin());
}

// Sizes go one by one, which torch parses faster than a tuple.
py::object new_tensor(Handle like, Sizes sizes, DType dtype) {
  static PyObject* const new_empty = PyUnicode_InternFromString("new_empty");
  static const Handle keywords = py::make_tuple("dtype").release();
  static const Handle torch = py::module_::import("torch").release();
  static const Handle int32 = torch.attr("int32"), float32 = torch.attr("float32"),
                      float64 = torch.attr("float64");

  const py::tuple owned(sizes.count());
  std::array<PyObject*, 66> arguments;
  arguments[0] = like.ptr();
  for (int dim = 0; dim < sizes.count(); ++dim) {
    arguments[1 + dim] = py::int_(sizes[dim]).release().ptr();
    PyTuple_SET_ITEM(owned.ptr(), dim, arguments[1 + dim]);
  }
  arguments[1 + sizes.count()] =
      (dtype == DType::kInt32 ? int32 : (dtype == DType::kFloat32 ? float32 : float64)).ptr();
  PyObject* const made =
      PyObject_VectorcallMethod(new_empty, arguments.data(), 1 + sizes.count(),
                                dtype == DType::kAbsent ? nullptr : keywords.ptr());
  if (!made) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

Buffer::Buffer(bool on_host, Handle like, Sizes sizes, DType dtype)
    : sizes_(sizes), strides_(sizes) {
  if (!on_host) {
    tensor_ = new_tensor(like, sizes, dtype);
    description_ = describe(tensor_);
    return;
  }
  int64_t count = 1;
  for (int dim = sizes.count() - 1; dim >= 0; count *= sizes[dim--]) strides_[dim] = count;
  host_memory_.reset(new char[count * element_bytes(dtype)]);
  const DLDataType type{dtype == DType::kInt32 ? kDLInt : kDLFloat,
                        uint8_t(8 * element_bytes(dtype)), 1};
  description_ = {
      host_memory_.get(), {kDLCPU, 0}, sizes.count(), type, sizes_.data(), strides_.data(), 0};
}

}  // namespace attnhead::bindings

#include "bindings/quick_checks.h"

#include <algorithm>

#include "common/params.h"

namespace attnhead::bindings {
namespace {

enum { kBatch, kHeads, kTokens, kDim };

bool is_float(const DLTensor& x) {
  const DType dtype = dtype_of(x.dtype);
  return is_16_bit(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

bool on_one_device(const DLTensor& a, const DLTensor& b) {
  return a.device.device_type == b.device.device_type && a.device.device_id == b.device.device_id;
}

bool is_on_usable_device(const DLTensor& x) {
  return x.device.device_type == kDLCPU || x.device.device_type == kDLCUDA;
}

bool goes_with(const DLTensor& x, const DLTensor& q) {
  return x.ndim == 4 && x.shape[kBatch] == q.shape[kBatch] && x.shape[kHeads] <= kMaxLength &&
         x.shape[kTokens] <= kMaxLength && x.shape[kDim] <= kMaxHeadDim &&
         dtype_of(x.dtype) == dtype_of(q.dtype) && on_one_device(x, q);
}

bool inputs_fit(const DLTensor& q, const DLTensor& k, const DLTensor& v, bool grouped) {
  if (!(is_on_usable_device(q) && is_float(q) && goes_with(q, q) && goes_with(k, q) &&
        goes_with(v, q))) {
    return false;
  }
  const int64_t heads = q.shape[kHeads], kv_heads = k.shape[kHeads];
  return (heads == kv_heads || (grouped && kv_heads > 0 && heads % kv_heads == 0)) &&
         k.shape[kDim] == q.shape[kDim] && std::equal(k.shape, k.shape + kDim, v.shape);
}

bool mask_fits(const DLTensor& mask, const DLTensor& q, const DLTensor& k) {
  const int64_t scores[] = {q.shape[kBatch], q.shape[kHeads], q.shape[kTokens], k.shape[kTokens]};
  const auto broadcasts = [](int64_t own, int64_t full) { return own == 1 || own == full; };
  return (is_float(mask) || dtype_of(mask.dtype) == DType::kBool) && on_one_device(mask, q) &&
         mask.ndim <= 4 &&
         std::equal(mask.shape, mask.shape + mask.ndim, scores + 4 - mask.ndim, broadcasts);
}

// Takes over the reference that Python's C interface returned.
bool is_true(PyObject* answer) {
  if (!answer) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(answer).ptr() == Py_True;
}

// Asked first, because torch takes milliseconds to raise that DLPack cannot describe a tensor.
bool is_meta(Handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("is_meta");
  return is_true(PyObject_GetAttr(tensor.ptr(), name));
}

bool requires_grad(Handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  return is_true(PyObject_GetAttr(tensor.ptr(), name));
}

bool has_no_element(const DLTensor& x) { return std::count(x.shape, x.shape + x.ndim, 0); }

bool has_plain_memory(Handle tensor, DLTensor& x) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  if (is_meta(tensor)) return false;
  x = describe(tensor);
  return is_on_usable_device(x) && (x.data || has_no_element(x)) &&
         !is_true(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg));
}

}  // namespace

bool OrdinaryInputs::read(Handle given_q, Handle given_k, Handle given_v, Handle given_mask,
                          bool grouped, bool grad_is_enabled) {
  static const Handle tensor_type = pybind11::module_::import("torch").attr("Tensor");
  const auto is_ordinary = [&](Handle tensor, DLTensor& x) {
    return pybind11::type::handle_of(tensor).is(tensor_type) &&
           !(grad_is_enabled && requires_grad(tensor)) && has_plain_memory(tensor, x) &&
           !has_no_element(x);
  };
  try {
    if (!is_ordinary(given_q, q) || !is_ordinary(given_k, k) || !is_ordinary(given_v, v) ||
        !inputs_fit(q, k, v, grouped)) {
      return false;
    }
    if (given_mask.is_none()) return true;
    if (!is_ordinary(given_mask, mask) || !mask_fits(mask, q, k)) return false;
  } catch (const pybind11::error_already_set&) {
    return false;  // DLPack cannot describe it
  }
  for (int dim = 0, own = mask.ndim - 4; dim < 4; ++dim, ++own) {
    mask_strides_[dim] = own < 0 ? 0 : mask.strides[own];
    mask_sizes_[dim] = mask_strides_[dim] == 0 ? 1 : mask.shape[own];
  }
  mask.ndim = 4, mask.shape = mask_sizes_, mask.strides = mask_strides_;
  const DType dtype = dtype_of(mask.dtype);
  return dtype == DType::kBool || dtype == DType::kFloat32 || dtype == dtype_of(q.dtype);
}

std::optional<bool> survey(const pybind11::tuple& types, const pybind11::tuple& arguments) {
  DLTensor unused;
  bool any_requires_grad = false;
  try {
    for (const Handle x : arguments) {
      if (x.is_none() || PyLong_Check(x.ptr()) || PyFloat_CheckExact(x.ptr())) continue;
      const auto is_type_of_x = [=](Handle type) { return type.is(pybind11::type::handle_of(x)); };
      if (std::none_of(types.begin(), types.end(), is_type_of_x) || !has_plain_memory(x, unused)) {
        return {};
      }
      any_requires_grad = any_requires_grad || requires_grad(x);
    }
  } catch (const pybind11::error_already_set&) {
    return {};  // DLPack cannot describe it
  }
  return any_requires_grad;
}

bool are_canonical(Handle tensor_type, Handle q, Handle k, Handle v, Handle mask, bool grouped) {
  for (const Handle x : {q, k, v, mask.is_none() ? q : mask}) {
    if (!pybind11::type::handle_of(x).is(tensor_type)) return false;
  }
  try {
    if (is_meta(q)) return false;
    const DLTensor queries = describe(q), keys = describe(k);
    return inputs_fit(queries, keys, describe(v), grouped) &&
           (mask.is_none() || mask_fits(describe(mask), queries, keys));
  } catch (const pybind11::error_already_set&) {
    return false;  // DLPack cannot describe a sparse or nested tensor, or one without memory
  }
}

}  // namespace attnhead::bindings

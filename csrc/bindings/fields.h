// Reading the fields of Python's named tuples, by name.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace attnhead::bindings {

using Handle = pybind11::handle;

// A borrowed Python object, and what an error calls it.
struct Named {
  const char* name;
  Handle value;
};

class Fields {
 public:
  explicit Fields(Handle owner) : owner_(owner) {
    if (!PyTuple_Check(owner.ptr())) throw pybind11::type_error("a named tuple is needed");
  }

  // `name` must be a string literal. The owner keeps the result alive.
  Named operator[](const char* name) const {
    PyObject* const value = PyTuple_GetItem(owner_.ptr(), index_of(name));
    if (!value) throw pybind11::error_already_set();
    return {name, value};
  }

 private:
  // Asking Python at each call would take longer than a small call's kernel, so the answers are
  // kept, each with a reference to its type.
  Py_ssize_t index_of(const char* name) const {
    struct Answer {
      const char* name;
      Handle type;
      Py_ssize_t index;
    };
    static std::vector<Answer> answers[256];
    std::vector<Answer>& known = answers[reinterpret_cast<uintptr_t>(name) % 256];
    const Handle type = pybind11::type::handle_of(owner_);
    for (const Answer& answer : known) {
      if (answer.name == name && answer.type.is(type)) return answer.index;
    }
    const auto index = type.attr("_fields").attr("index")(name).cast<Py_ssize_t>();
    known.push_back({name, type.inc_ref(), index});
    return index;
  }

  Handle owner_;
};

}  // namespace attnhead::bindings

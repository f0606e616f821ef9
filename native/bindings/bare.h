// Python functions that skip pybind11's dispatch, which costs as much as the rest of a quick call.
#pragma once

#include <pybind11/pybind11.h>

#include <new>
#include <stdexcept>

namespace opspec {

namespace py = pybind11;

// A function that calls kBody(arguments) on a copy of `value` that it owns.
template <auto kBody, class Value>
py::object bare_function(const Value& value) {
  static PyMethodDef definition = {
      "native",
      [](PyObject* owner, PyObject* arguments) -> PyObject* {
        try {
          auto& own = *static_cast<Value*>(PyCapsule_GetPointer(owner, nullptr));
          return (own.*kBody)(py::reinterpret_borrow<py::tuple>(arguments)).release().ptr();
        } catch (py::error_already_set& error) {
          error.restore();
        } catch (const py::builtin_exception& error) {
          error.set_error();
        } catch (const std::bad_alloc&) {
          PyErr_NoMemory();
        } catch (const std::invalid_argument& error) {
          PyErr_SetString(PyExc_ValueError, error.what());
        } catch (const std::exception& error) {
          PyErr_SetString(PyExc_RuntimeError, error.what());
        }
        return nullptr;
      },
      METH_VARARGS, nullptr};
  const py::capsule owner(new Value(value), [](void* own) { delete static_cast<Value*>(own); });
  PyObject* function = PyCFunction_New(&definition, owner.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

inline void require_arguments(bool fit) {
  if (!fit) throw py::type_error("wrong arguments for a native function");
}

}  // namespace opspec

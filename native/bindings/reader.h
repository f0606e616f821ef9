// Reads one framework's plain tensors, and recognises a repeated call by its fingerprint.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "bindings/bare.h"
#include "bindings/tensors.h"

namespace opspec {

// A question about the framework's state, and its answer when nothing special is going on.
using Guard = std::pair<py::object, py::object>;

class Reader {
 public:
  Reader(std::vector<py::object> types, py::object is_odd, std::vector<Guard> guards)
      : types_(std::move(types)), is_odd_(std::move(is_odd)), guards_(std::move(guards)) {
    for (const py::object& type : types_) exporters_.push_back(exporter_of(type));
  }

  // False for any other object, and for a tensor whose elements are not simply in its memory.
  bool read(PyObject* object, PackedTensor& packed) const {
    for (size_t i = 0; i < types_.size(); ++i) {
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != types_[i].ptr()) continue;
      if (!exporters_[i]) return false;
      if (exporters_[i](object, &packed) != 0) {
        PyErr_Clear();
        return false;
      }
      return packed.data && packed.rank >= 0 && packed.rank <= OPSPEC_MAX_RANK &&
             (packed.strides || packed.rank == 0);
    }
    return false;
  }

  py::object fingerprint(const py::tuple& arguments) const {
    require_arguments(arguments.size() == 2 && py::isinstance<py::tuple>(arguments[0]));
    std::string key;
    if (!write_fingerprint(key, arguments[0], arguments[1])) return py::none();
    return py::bytes(key);
  }

  bool write_fingerprint(std::string& key, const py::tuple& tensors, py::handle settings) const {
    for (const auto& [question, usual] : guards_) {
      if (!ask(PyObject_CallNoArgs(question.ptr())).equal(usual)) return false;
    }
    key.reserve(512);
    for (const py::handle tensor : tensors) {
      if (!add_tensor(key, tensor.ptr())) return false;
    }
    return add_value(key, settings.ptr(), 0);
  }

 private:
  template <class Item>
  static void add(std::string& key, char tag, const Item* items, int32_t count) {
    key += tag;
    key.append(reinterpret_cast<const char*>(&count), sizeof count);
    if (count) key.append(reinterpret_cast<const char*>(items), count * sizeof(Item));
  }

  bool add_tensor(std::string& key, PyObject* tensor) const {
    if (tensor == Py_None) return key += '-', true;
    PackedTensor packed;
    if (!read(tensor, packed) || is_odd(tensor)) return false;
    const int32_t kind[] = {packed.device_type, packed.device_index, packed.type_code, packed.bits,
                            packed.lanes};
    add(key, 'k', kind, std::size(kind));
    add(key, 'x', packed.shape, packed.rank);
    add(key, 'x', packed.strides, packed.rank);
    return true;
  }

  bool is_odd(PyObject* tensor) const {
    return !is_odd_.is_none() &&
           !ask(PyObject_CallOneArg(is_odd_.ptr(), tensor)).is(py::handle(Py_False));
  }

  static py::object ask(PyObject* answer) {
    if (!answer) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer);
  }

  // Types count too, so True, 1 and 1.0 differ, as do 0.0 and -0.0.
  static bool add_value(std::string& key, PyObject* value, int depth) {
    constexpr int kMaxDepth = 6, kMaxItems = 256;
    if (depth > kMaxDepth) return false;
    if (value == Py_None || PyBool_Check(value)) {
      key += value == Py_None ? 'N' : value == Py_True ? 'T' : 'F';
    } else if (PyLong_CheckExact(value)) {
      int overflow;
      const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow) return false;
      add(key, 'i', &number, 1);
    } else if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      add(key, 'f', &number, 1);
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      if (PyUnicode_GET_LENGTH(value) > kMaxItems) return false;
      add(key, 's', PyUnicode_1BYTE_DATA(value), PyUnicode_GET_LENGTH(value));
    } else if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
      if (PySequence_Fast_GET_SIZE(value) > kMaxItems) return false;
      key += PyList_CheckExact(value) ? '[' : '(';
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add_value(key, PySequence_Fast_GET_ITEM(value, i), depth + 1)) return false;
      }
      key += ')';
    } else if (PyDict_CheckExact(value)) {
      key += '{';
      PyObject *name, *item;
      for (Py_ssize_t position = 0; PyDict_Next(value, &position, &name, &item);) {
        if (!add_value(key, name, depth + 1) || !add_value(key, item, depth + 1)) return false;
      }
      key += '}';
    } else {
      return false;
    }
    return true;
  }

  std::vector<py::object> types_;
  std::vector<Exporter> exporters_;
  py::object is_odd_;
  std::vector<Guard> guards_;
};

}  // namespace opspec

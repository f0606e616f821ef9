#include "bindings/plans.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "bindings/calls.h"
#include "bindings/tensors.h"

namespace py = pybind11;

namespace opspec {
namespace {

// One framework's plain tensors.
class Reader {
 public:
  Reader(std::vector<py::object> types, py::object is_odd)
      : types_(std::move(types)), is_odd_(std::move(is_odd)) {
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

  py::object fingerprint(const py::tuple& tensors, py::handle settings) const {
    std::string key;
    key.reserve(512);
    for (const py::handle tensor : tensors) {
      if (!add_tensor(key, tensor.ptr())) return py::none();
    }
    if (!add_value(key, settings.ptr(), 0)) return py::none();
    return py::bytes(key);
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
    if (is_odd_.is_none()) return false;
    const auto said = py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_odd_.ptr(), tensor));
    if (!said) throw py::error_already_set();
    return said.ptr() != Py_False;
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
};

// For one tensor: a function that gives it, or None, and the order in which to read its axes.
using Slot = std::pair<py::object, std::vector<int>>;

// A plan saves working a call out, but none of the checks that keep a kernel in bounds.
class Plan {
 public:
  Plan(Reader reader, std::string kernel, std::vector<int64_t> ints, std::vector<double> floats,
       int64_t skip, std::vector<Slot> inputs, std::vector<Slot> outputs,
       std::optional<cpu::OpenMp> threads)
      : reader_(std::move(reader)),
        kernel_(std::move(kernel)),
        ints_(std::move(ints)),
        floats_(std::move(floats)),
        skip_(skip),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        threads_(threads) {
    if (inputs_.size() > OPSPEC_MAX_INPUTS || outputs_.size() > OPSPEC_MAX_OUTPUTS) {
      throw py::value_error("too many tensors for a native kernel");
    }
    for (const auto* slots : {&inputs_, &outputs_}) {
      for (const Slot& slot : *slots) require_permutation(slot.second);
    }
  }

  py::list run(const py::tuple& inputs, py::handle into) const {
    if (inputs.size() != inputs_.size()) throw py::value_error("the plan has other inputs");
    OpspecCall call = start_call(kernel_, ints_, floats_, skip_);
    py::object held[OPSPEC_MAX_INPUTS];
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto& [make_dense, order] = inputs_[i];
      held[i] = make_dense.is_none() ? py::object(inputs[i]) : make_dense(inputs[i]);
      view(held[i], order, call.inputs[i]);
    }
    py::list outputs(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const auto& [allocate, order] = outputs_[i];
      auto output = py::reinterpret_borrow<py::object>(i == 0 ? into : py::handle(Py_None));
      if (output.is_none() && !allocate.is_none()) output = allocate();
      view(output, order, call.outputs[i]);
      outputs[i] = std::move(output);
    }
    finish_call(call, threads_ ? &*threads_ : nullptr);
    return outputs;
  }

 private:
  static void require_permutation(std::vector<int> order) {
    std::sort(order.begin(), order.end());
    for (size_t i = 0; i < order.size(); ++i) {
      if (order[i] != int(i)) throw py::value_error("an order must name each axis once");
    }
  }

  void view(py::handle object, const std::vector<int>& order, OpspecTensor& tensor) const {
    if (object.is_none()) return;
    PackedTensor packed;
    if (!reader_.read(object.ptr(), packed)) throw py::value_error("a plan takes plain tensors");
    int64_t shape[OPSPEC_MAX_RANK], strides[OPSPEC_MAX_RANK];
    if (!order.empty()) {
      if (int(order.size()) != packed.rank) throw py::value_error("the plan has another rank");
      for (size_t i = 0; i < order.size(); ++i) {
        shape[i] = packed.shape[order[i]];
        strides[i] = packed.strides[order[i]];
      }
      packed.shape = shape;
      packed.strides = strides;
    }
    if (view_packed(packed, tensor).device != OPSPEC_CPU) {
      throw py::value_error("a plan takes tensors on the CPU");
    }
  }

  Reader reader_;
  std::string kernel_;
  std::vector<int64_t> ints_;
  std::vector<double> floats_;
  int64_t skip_;
  std::vector<Slot> inputs_, outputs_;
  std::optional<cpu::OpenMp> threads_;
};

}  // namespace

void define_plans(py::module_& module) {
  py::class_<Reader>(module, "Reader")
      .def(py::init<std::vector<py::object>, py::object>())
      .def("fingerprint", &Reader::fingerprint);
  py::class_<Plan>(module, "Plan")
      .def(py::init<Reader, std::string, std::vector<int64_t>, std::vector<double>, int64_t,
                    std::vector<Slot>, std::vector<Slot>, std::optional<cpu::OpenMp>>())
      .def("run", &Plan::run);
}

}  // namespace opspec

// A CPU call that has been worked out, so that it can be repeated without Python's help.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>

#include "bindings/calls.h"
#include "bindings/reader.h"

namespace opspec {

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

}  // namespace opspec

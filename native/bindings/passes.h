// The two passes of a torch.autograd.Function, for the calls of one signature.
// In Python they would take a fifth of the time of a call on half a megabyte.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "bindings/plan.h"

namespace opspec {

class Passes {
 public:
  Passes(Plan forward, std::vector<size_t> kept, Reader reader, py::object plan_backward,
         py::object run_backward)
      : forward_(std::move(forward)),
        kept_(std::move(kept)),
        reader_(std::move(reader)),
        plan_backward_(std::move(plan_backward)),
        run_backward_(std::move(run_backward)) {}

  py::object forward(const py::tuple& arguments) const {
    require_arguments(!arguments.empty());
    const py::object ctx = arguments[0];
    const auto inputs =
        py::reinterpret_steal<py::tuple>(PyTuple_GetSlice(arguments.ptr(), 1, arguments.size()));
    if (!inputs) throw py::error_already_set();
    const py::list outputs = forward_.run(inputs, py::none());
    py::tuple kept(kept_.size());
    for (size_t i = 0; i < kept_.size(); ++i) {
      const size_t place = kept_[i];
      kept[i] = place < inputs.size() ? py::object(inputs[place]) : outputs[place - inputs.size()];
    }
    ctx.attr(to_save_) = kept;
    return outputs[0];
  }

  py::tuple backward(const py::tuple& arguments) {
    require_arguments(arguments.size() == 2);
    const py::object ctx = arguments[0], grad = arguments[1];
    // Checkpointing lets the saved tensors be read only once.
    const py::tuple inputs = py::make_tuple(grad) + ctx.attr(saved_tensors_);
    const py::tuple wanted = ctx.attr(needs_input_grad_);
    const auto plan = plan_for(inputs, wanted);
    return plan ? py::tuple(plan->run(inputs, py::none()))
                : py::tuple(run_backward_(inputs, wanted));
  }

 private:
  std::shared_ptr<const Plan> plan_for(const py::tuple& inputs, const py::tuple& wanted) {
    std::string key;
    if (!reader_.write_fingerprint(key, inputs, wanted)) return nullptr;
    if (key == last_key_) return last_plan_;
    const py::object found = plan_backward_(inputs, wanted);
    auto plan = found.is_none() ? nullptr : std::make_shared<const Plan>(found.cast<const Plan&>());
    last_key_ = std::move(key);
    last_plan_ = plan;
    return plan;
  }

  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  Plan forward_;
  std::vector<size_t> kept_;  // Places among the inputs followed by the outputs.
  Reader reader_;
  py::object plan_backward_, run_backward_;
  std::string last_key_;
  std::shared_ptr<const Plan> last_plan_;
  py::object to_save_ = name("to_save"), saved_tensors_ = name("saved_tensors"),
             needs_input_grad_ = name("needs_input_grad");
};

}  // namespace opspec

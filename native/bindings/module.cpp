// opspec_native._native. Its stub, _native.pyi, documents each function.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "bindings/calls.h"
#include "bindings/passes.h"
#include "bindings/tensors.h"
#include "bindings/xla.h"
#include "common/api.h"
#include "common/signature.h"
#include "cpu/targets.h"
#include "cpu/threads.h"
#include "cuda/table.h"

namespace py = pybind11;

namespace opspec {
namespace {

using Objects = std::vector<py::object>;

template <size_t kSlots, class View>
void fill_slots(const Objects& objects, OpspecTensor (&slots)[kSlots], View view) {
  if (objects.size() > kSlots) throw py::value_error("too many tensors for a native kernel");
  for (size_t i = 0; i < objects.size(); ++i) {
    if (!objects[i].is_none()) view(objects[i], slots[i]);
  }
}

void run(const std::string& kernel, const std::vector<int64_t>& ints,
         const std::vector<double>& floats, int64_t skip, const Objects& inputs,
         const Objects& outputs, const py::object& scratch, uintptr_t stream,
         const cpu::OpenMp* threads) {
  OpspecCall call = start_call(kernel, ints, floats, skip);
  std::optional<Placement> common;
  const auto view = [&common](bool written) {
    return [&common, written](py::handle object, OpspecTensor& tensor) {
      const Placement place = view_tensor(object, written, tensor);
      if (common && (common->device != place.device || common->index != place.index)) {
        throw py::value_error("the tensors of a native kernel must be on one device");
      }
      common = place;
    };
  };
  fill_slots(inputs, call.inputs, view(false));
  fill_slots(outputs, call.outputs, view(true));
  if (!scratch.is_none()) {
    OpspecTensor space{};
    view(true)(scratch, space);
    call.scratch = space.data;
    call.scratch_bytes = space.data ? element_count(space) * dtype_bytes(space.dtype) : 0;
  }
  if (common) {
    call.device = common->device;
    call.device_index = common->index;
  }
  call.stream = reinterpret_cast<void*>(stream);
  finish_call(call, threads);
}

int64_t scratch_bytes(const std::string& kernel, const std::vector<int64_t>& ints,
                      const std::vector<double>& floats, int64_t skip, const Objects& inputs,
                      const std::string& device) {
  if (device != "cpu" && device != "cuda") throw py::value_error("no such device: " + device);
  OpspecCall call = start_call(kernel, ints, floats, skip);
  call.device = device == "cpu" ? OPSPEC_CPU : OPSPEC_CUDA;
  fill_slots(inputs, call.inputs, view_spec);
  raise_unless_ok(kApi.describe(&call), call);
  return call.scratch_bytes;
}

// Looks where the loader did for that library: in the global scope, then among its dependencies.
std::optional<cpu::OpenMp> openmp_of(const std::string& library) {
  void* const loaded = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!loaded) return std::nullopt;
  for (void* scope : {static_cast<void*>(RTLD_DEFAULT), loaded}) {
    cpu::OpenMp runtime;
    const auto find = [scope](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(scope, name));
      return function != nullptr;
    };
    if (find(runtime.parallel, "GOMP_parallel") &&
        find(runtime.max_threads, "omp_get_max_threads") &&
        find(runtime.thread_number, "omp_get_thread_num")) {
      return runtime;
    }
  }
  return std::nullopt;
}

void define_plans(py::module_& module) {
  py::class_<Reader>(module, "Reader")
      .def(py::init<std::vector<py::object>, py::object, std::vector<Guard>>(), py::arg("types"),
           py::arg("is_odd"), py::arg("guards") = std::vector<Guard>())
      .def_property_readonly("fingerprint", bare_function<&Reader::fingerprint, Reader>);
  py::class_<Plan>(module, "Plan")
      .def(py::init<Reader, std::string, std::vector<int64_t>, std::vector<double>, int64_t,
                    std::vector<Slot>, std::vector<Slot>, std::optional<cpu::OpenMp>>())
      .def("run", &Plan::run);
  py::class_<Passes>(module, "Passes")
      .def(py::init<Plan, std::vector<size_t>, Reader, py::object, py::object>())
      .def_property_readonly("forward", bare_function<&Passes::forward, Passes>)
      .def_property_readonly("backward", bare_function<&Passes::backward, Passes>);
  module.def("as_method", [](py::handle function) {
    return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
  });
}

py::dict xla_handlers() {
  py::dict handlers;
#ifdef OPSPEC_WITH_XLA
  handlers["cpu"] = py::capsule(xla_handler(OPSPEC_CPU));
  handlers["cuda"] = py::capsule(xla_handler(OPSPEC_CUDA));
#endif
  return handlers;
}

}  // namespace
}  // namespace opspec

PYBIND11_MODULE(_native, module) {
  using namespace opspec;
  py::class_<cpu::OpenMp>(module, "OpenMp");
  module.def("run", run, py::arg("kernel"), py::arg("ints"), py::arg("floats"), py::arg("skip"),
             py::arg("inputs"), py::arg("outputs"), py::arg("scratch") = py::none(),
             py::arg("stream") = 0, py::arg("threads") = nullptr);
  module.def("openmp_of", openmp_of);
  define_plans(module);
  module.def("scratch_bytes", scratch_bytes);
  module.def("api_address", [] { return reinterpret_cast<uintptr_t>(&kApi); });
  module.def("xla_handlers", xla_handlers);
  module.def("available_targets", cpu::available_targets);
  module.def("target", cpu::target);
  module.def("set_target", cpu::set_target);
  module.def("thread_count", cpu::thread_count);
  module.def("set_thread_count", cpu::set_thread_count);
#ifdef OPSPEC_WITH_CUDA
  module.def("cuda_status", cuda::status);
  module.def("cuda_obstacle", cuda::obstacle);
#else
  module.def("cuda_status", [] { return "not built"; });
  module.def("cuda_obstacle", [](int) { return "the CUDA kernels were not built"; });
#endif
}

#include "bindings/tensors.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "common/signature.h"

namespace py = pybind11;

namespace opspec {
namespace {

// What a capsule named "dlpack_exchange_api" points to, in version 1 of the DLPack standard.
struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* older;
  void* unused[3];
  Exporter exporter;
};

template <class Extent>
void set_shape(OpspecTensor& tensor, const Extent* shape, int64_t rank) {
  if (rank < 0 || rank > OPSPEC_MAX_RANK) {
    throw py::value_error("native kernels take tensors of rank 64 at most");
  }
  tensor.rank = rank;
  std::copy(shape, shape + rank, tensor.shape);
}

template <class Stride>
void require_dense(const OpspecTensor& tensor, const Stride* strides, int64_t expected) {
  if (element_count(tensor) == 0 || !strides) return;
  for (int axis = tensor.rank - 1; axis >= 0; expected *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && strides[axis] != expected) {
      throw py::value_error(describe_tensor(tensor) + " is not dense and row-major: axis " +
                            std::to_string(axis) + " has stride " + std::to_string(strides[axis]));
    }
  }
}

OpspecDtype dtype_named(const std::string& name) {
  for (int code = OPSPEC_FLOAT16; code <= OPSPEC_INT32; ++code) {
    if (name == dtype_name(OpspecDtype(code))) return OpspecDtype(code);
  }
  throw py::value_error("native kernels do not take the dtype " + name);
}

Placement view_array(const py::array& array, bool written, OpspecTensor& tensor) {
  const py::dtype dtype = array.dtype();
  if (dtype.byteorder() != '=' && dtype.byteorder() != '|') {
    throw py::value_error("native kernels need the machine's byte order");
  }
  // NumPy builds `name` in Python, which takes longer than a small kernel.
  tensor.dtype = dtype_named(dtype.attr("type").attr("__name__").cast<std::string>());
  set_shape(tensor, array.shape(), array.ndim());
  require_dense(tensor, array.strides(), dtype_bytes(tensor.dtype));
  if (written && !array.writeable()) throw py::value_error("an output is read-only");
  tensor.data = const_cast<void*>(array.data());
  return {OPSPEC_CPU, -1};
}

OpspecDtype dtype_of(const PackedTensor& packed) {
  static const char* const kFamilies[] = {"int", "uint", "float", "opaque", "bfloat"};
  if (packed.type_code == 2 && packed.lanes == 1 && packed.bits == 32) return OPSPEC_FLOAT32;
  const std::string family = packed.type_code < 5 && packed.lanes == 1
                                 ? kFamilies[packed.type_code]
                                 : "code " + std::to_string(packed.type_code) + " of bits ";
  return dtype_named(family + std::to_string(packed.bits));
}

}  // namespace

Exporter exporter_of(py::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table && table->major != 1) table = table->older;
  return table ? table->exporter : nullptr;
}

Placement view_packed(const PackedTensor& packed, OpspecTensor& tensor) {
  tensor.dtype = dtype_of(packed);
  set_shape(tensor, packed.shape, packed.rank);
  require_dense(tensor, packed.strides, 1);
  tensor.data = packed.data ? packed.data + packed.byte_offset : nullptr;
  constexpr int kCpu = 1, kCuda = 2, kPinned = 3;
  if (packed.device_type == kCpu || packed.device_type == kPinned) return {OPSPEC_CPU, -1};
  if (packed.device_type == kCuda) return {OPSPEC_CUDA, packed.device_index};
  throw py::value_error("native kernels do not run on DLPack device type " +
                        std::to_string(packed.device_type));
}

Placement view_tensor(py::handle object, bool written, OpspecTensor& tensor) {
  if (PyCapsule_IsValid(object.ptr(), "dltensor")) {
    return view_packed(*static_cast<PackedTensor*>(PyCapsule_GetPointer(object.ptr(), "dltensor")),
                       tensor);
  }
  if (py::isinstance<py::array>(object)) {
    return view_array(py::reinterpret_borrow<py::array>(object), written, tensor);
  }
  throw py::type_error(std::string("expected a NumPy array or an unused DLPack capsule, got ") +
                       Py_TYPE(object.ptr())->tp_name);
}

void view_spec(py::handle object, OpspecTensor& tensor) {
  const auto [shape, name] = object.cast<std::pair<std::vector<int64_t>, std::string>>();
  tensor.dtype = dtype_named(name);
  set_shape(tensor, shape.data(), shape.size());
}

}  // namespace opspec

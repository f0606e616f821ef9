// Python's tensors as the C interface's.
#pragma once

#include <pybind11/pybind11.h>

#include "opspec_abi.h"

namespace opspec {

struct Placement {
  OpspecDevice device;
  int index;
};

// The start of what a capsule named "dltensor" points to, as the DLPack standard lays it out.
struct PackedTensor {
  char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Describes a framework's tensor, allocating nothing. Sets a Python error unless it returns 0.
using Exporter = int (*)(void* tensor, PackedTensor* out);

// The exporter in a tensor type's `__dlpack_c_exchange_api__`, or null if it offers none.
Exporter exporter_of(pybind11::handle type);

// Throws unless the tensor is dense, row-major and of a known dtype.
Placement view_packed(const PackedTensor& packed, OpspecTensor& tensor);

// Reads a NumPy array or a DLPack capsule, which it leaves unconsumed. Throws unless the tensor is
// dense, row-major, of a known dtype and, if `written`, writeable.
Placement view_tensor(pybind11::handle object, bool written, OpspecTensor& tensor);

// Reads a (shape, dtype name) pair.
void view_spec(pybind11::handle object, OpspecTensor& tensor);

}  // namespace opspec

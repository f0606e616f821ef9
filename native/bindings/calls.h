// What the ways of calling a kernel from Python share.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "common/api.h"
#include "cpu/threads.h"

namespace opspec {

// The call points into its arguments, which must outlive it.
inline OpspecCall start_call(const std::string& kernel, const std::vector<int64_t>& ints,
                             const std::vector<double>& floats, int64_t skip) {
  OpspecCall call{};
  call.kernel = kernel.c_str();
  call.ints = ints.data();
  call.int_count = ints.size();
  call.floats = floats.data();
  call.float_count = floats.size();
  call.skip = skip;
  call.device_index = -1;
  return call;
}

inline void raise_unless_ok(OpspecStatus status, const OpspecCall& call) {
  if (status == OPSPEC_OK) return;
  PyErr_SetString(status == OPSPEC_INVALID     ? PyExc_ValueError
                  : status == OPSPEC_NO_MEMORY ? PyExc_MemoryError
                                               : PyExc_RuntimeError,
                  call.message);
  throw pybind11::error_already_set();
}

// Checks and runs the call, without the GIL.
inline void finish_call(OpspecCall& call, const cpu::OpenMp* threads) {
  OpspecStatus status;
  {
    const pybind11::gil_scoped_release release;
    const cpu::BorrowedThreads borrowed(threads);
    status = kApi.run(&call);
  }
  raise_unless_ok(status, call);
}

}  // namespace opspec

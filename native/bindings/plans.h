// The quick way to repeat a call: recognise it by its fingerprint, then run its plan.
#pragma once

#include <pybind11/pybind11.h>

namespace opspec {

void define_plans(pybind11::module_& module);

}  // namespace opspec

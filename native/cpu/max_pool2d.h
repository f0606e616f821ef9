// What the two passes of max_pool2d share.
#pragma once

#include "cpu/streaming.h"
#include "cpu/window_links.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Calls body(element, index) with values of their types, unless there is nothing to do.
template <class Body>
void with_pool_types(const PoolArgs& a, Body body) {
  if (a.batch * a.channels == 0) return;
  with_element_type(a.dtype, [&](auto element) {
    if (a.index_dtype == OPSPEC_UINT8) return body(element, std::uint8_t{});
    body(element, std::int32_t{});
  });
}

// Whether windows are `kernel` long, undilated, and two apart.
inline bool halves(const WindowAxis& axis, int64_t kernel) {
  return axis.kernel == kernel && axis.stride == 2 && axis.dilation == 1;
}

}  // namespace opspec::cpu::OPSPEC_TARGET

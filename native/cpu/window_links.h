// Which inputs and outputs of a sliding window meet along one axis, padding left out.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

struct Link {
  int64_t other, tap;
};

template <bool kByInput>
InverseMap<Link> links_along(const WindowAxis& axis) {
  const int64_t capacity = axis.out * min(axis.kernel, axis.in);
  return InverseMap<Link>(kByInput ? axis.in : axis.out, capacity, [&axis](auto add) {
    for (int64_t o = 0; o < axis.out; ++o) {
      const Span taps = taps_inside(axis, o);
      for (int64_t t = taps.begin; t < taps.end; ++t) {
        const int64_t i = o * axis.stride - axis.before + t * axis.dilation;
        add(kByInput ? i : o, Link{kByInput ? o : i, t});
      }
    }
  });
}

// For each input, the outputs that read it.
inline InverseMap<Link> readers_of(const WindowAxis& axis) { return links_along<true>(axis); }

// For each output, the inputs that it reads.
inline InverseMap<Link> inputs_of(const WindowAxis& axis) { return links_along<false>(axis); }

// From a window's first tap to its last.
inline int64_t extent_of(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

// The inputs that lie within the windows of some outputs.
inline Span inputs_reached(const WindowAxis& axis, Span outputs) {
  const auto clamped = [&axis](int64_t i) { return min(max(i - axis.before, 0), axis.in); };
  return {clamped(outputs.begin * axis.stride),
          clamped((outputs.end - 1) * axis.stride + extent_of(axis))};
}

// The outputs whose `tap` reads the input.
inline Span outputs_inside(const WindowAxis& axis, int64_t tap) {
  return steps_inside(tap * axis.dilation - axis.before, axis.stride, axis.out, axis.in);
}

}  // namespace opspec::cpu::OPSPEC_TARGET

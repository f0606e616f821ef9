// The methods that conv2d chooses among.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Whether each output pixel reads the input pixel in its place, and no other.
inline bool is_pointwise(const ConvArgs& a) {
  const auto is_identity = [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.in == axis.out;
  };
  return is_identity(a.h) && is_identity(a.w);
}

// One input and one output channel a group, in either layout.
void depthwise(const ConvArgs&);
void depthwise_grad(const ConvArgs&);

// On unfolded planes. With channels last, only for the input gradient or a pointwise layer.
void planar_conv2d(const ConvArgs&);
void planar_input_grad(const ConvArgs&);
void planar_weight_grad(const ConvArgs&);

// On padded blocks with their channels last, from either layout. The input gradient multiplies
// weights by the zeros around the gradient.
void interleaved_conv2d(const ConvArgs&);
void interleaved_input_grad(const ConvArgs&);
void interleaved_weight_grad(const ConvArgs&);

}  // namespace opspec::cpu::OPSPEC_TARGET

#pragma once

#include "common/kernels.h"

namespace opspec::cpu::OPSPEC_TARGET {

void hswish(const HswishArgs&, Context&);
void hswish_grad(const HswishArgs&, Context&);
void pad(const PadArgs&, Context&);
void pad_grad(const PadArgs&, Context&);
void max_pool2d(const PoolArgs&, Context&);
void max_pool2d_grad(const PoolArgs&, Context&);
void conv2d(const ConvArgs&, Context&);
void conv2d_grad(const ConvArgs&, Context&);
void norm(const NormArgs&, Context&);
void norm_moments(const NormArgs&, Context&);
// Also serves norm_grad_sums and norm_grad_apply: it computes whichever outputs are present.
void norm_grad(const NormArgs&, Context&);

extern const Kernels kKernels;

}  // namespace opspec::cpu::OPSPEC_TARGET

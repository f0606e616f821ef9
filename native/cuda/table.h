// The CUDA kernels as the rest of the library sees them. Needs no CUDA header.
#pragma once

#include <string>

#include "common/kernels.h"

namespace opspec::cuda {

const Kernels& kernels();

// The GPUs that the driver reports, or why there are none. Starts the driver.
std::string status();

// Why this GPU cannot run the kernels, or nothing if it can. Starts the driver.
std::string obstacle(int device_index);

// Throws unless the build holds code that the driver can run on the current device.
void load_kernels();

// Launches a kernel that does nothing.
void idle(Context&);

void hswish(const HswishArgs&, Context&);
void pad(const PadArgs&, Context&);
void pad_grad(const PadArgs&, Context&);
void max_pool2d(const PoolArgs&, Context&);
void max_pool2d_grad(const PoolArgs&, Context&);
void norm(const NormArgs&, Context&);
void norm_grad(const NormArgs&, Context&);

}  // namespace opspec::cuda

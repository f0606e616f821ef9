#include "cuda/launch.cuh"
#include "cuda/table.h"

namespace opspec::cuda {
namespace {

OPSPEC_KERNEL idle_kernel() {}

}  // namespace

void idle(Context& context) { launch(idle_kernel, {1}, context); }

void load_kernels() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, idle_kernel), "loading the kernels");
}

}  // namespace opspec::cuda

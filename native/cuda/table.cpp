#include "cuda/table.h"

#include <cuda_runtime.h>

#include "cuda/errors.h"

namespace opspec::cuda {
namespace {

// Makes a device current, and afterwards the one that the caller had.
class DeviceScope {
 public:
  explicit DeviceScope(int wanted) {
    int current;
    check(cudaGetDevice(&current), "finding the current device");
    if (wanted < 0 || wanted == current) return;
    check(cudaSetDevice(wanted), "selecting the tensors' device");
    previous_ = current;
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ >= 0) cudaSetDevice(previous_);
  }

 private:
  int previous_ = -1;
};

enum class Needs { kNothing, kScratch };

// Sizing happens while a framework traces, so it must not touch the driver.
template <auto kKernel, Needs kNeeds = Needs::kNothing, class Args>
void on_device(const Args& args, Context& context) {
  if (context.sizing) {
    if (kNeeds == Needs::kScratch) kKernel(args, context);
    return;
  }
  const DeviceScope scope(context.device_index);
  kKernel(args, context);
  // An empty tensor needs no work, but XLA refuses a captured call that launched nothing.
  if (!context.launched) idle(context);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels k{};
    k.hswish = k.hswish_grad = on_device<hswish>;
    k.pad = on_device<pad>;
    k.pad_grad = on_device<pad_grad>;
    k.max_pool2d = on_device<max_pool2d>;
    k.max_pool2d_grad = on_device<max_pool2d_grad>;
    k.norm = k.norm_moments = on_device<norm, Needs::kScratch>;
    k.norm_grad = k.norm_grad_sums = k.norm_grad_apply = on_device<norm_grad, Needs::kScratch>;
    return k;
  }();
  return table;
}

std::string obstacle(int device_index) {
  try {
    const DeviceScope scope(device_index);
    load_kernels();
    return "";
  } catch (const std::runtime_error& error) {
    cudaGetLastError();  // Clears it.
    return error.what();
  }
}

std::string status() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess)
    return "built, " + std::to_string(count) + (count == 1 ? " GPU" : " GPUs");
  // The runtime gives this code for a missing driver too.
  if (error == cudaErrorInsufficientDriver) {
    return "built, but no driver for CUDA " + std::to_string(CUDART_VERSION / 1000) + " was found";
  }
  return std::string("built, but ") + cudaGetErrorString(error);
}

}  // namespace opspec::cuda

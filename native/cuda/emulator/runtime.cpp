// Three emulated devices, the last too old for the kernels, and launches that check what a real
// device would.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

namespace opspec::cuda {
uint4 shared_memory[(48 << 10) / sizeof(uint4)];
}

namespace {

constexpr int kDevices = 3, kOldDevice = 2;
int current_device = 0;
const char* last_fault = "";

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  static const char* const kTexts[] = {"no error",
                                       "no driver",
                                       "invalid configuration argument",
                                       "invalid device ordinal",
                                       "invalid resource handle",
                                       "no kernel image"};
  return error == cudaErrorLaunchFailure ? last_fault : kTexts[error];
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

// One multiprocessor, so that tensors of a modest size make a grid-stride loop go round.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return current_device == kOldDevice ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

int64_t emulator::launches = 0;

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, Work work) {
  auto& shared = opspec::cuda::shared_memory;
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > kMaxThreads ||
      config.dynamicSmemBytes > sizeof shared) {
    return cudaErrorInvalidConfiguration;
  }
  const auto stream = reinterpret_cast<intptr_t>(config.stream);
  if (stream != 0 && stream != current_device + 1) return cudaErrorInvalidResourceHandle;
  ASAN_POISON_MEMORY_REGION(shared, sizeof shared);
  ASAN_UNPOISON_MEMORY_REGION(shared, config.dynamicSmemBytes);
  ++launches;
  gridDim.x = blocks;
  for (unsigned block : in_order(blocks)) {
    blockIdx.x = block;
    std::memset(shared, 0xff, config.dynamicSmemBytes);  // NaN in every floating type
    if (const char* fault = run_block(threads, work)) {
      last_fault = fault;
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

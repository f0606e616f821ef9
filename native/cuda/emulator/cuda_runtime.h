// The part of CUDA that our kernels use, on the CPU. Each CUDA thread is a fiber.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "scheduler.h"

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline __attribute__((always_inline))
#define __syncthreads() emulator::synchronise_block(__LINE__)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline uint64_t __shfl_down_sync(unsigned mask, uint64_t value, unsigned distance) {
  return emulator::shuffle_down(mask, value, distance);
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorNoKernelImageForDevice,
  cudaErrorLaunchFailure,
};

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

// Stream n, counted from 1, belongs to device n - 1. Stream 0 is the current device's.
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

// There is no call here that allocates, copies or waits, so kernels that emulate make none.
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

cudaError_t cudaGetLastError();

struct cudaFuncAttributes {};
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)());

namespace emulator {
extern int64_t launches;
cudaError_t launch(const cudaLaunchConfig_t& config, Work work);
}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const struct Bound {
    void (*kernel)(Parameters...);
    std::tuple<Parameters...> parameters;
  } bound{kernel, {arguments...}};
  const auto call = [](const void* data) {
    const Bound& own = *static_cast<const Bound*>(data);
    std::apply(own.kernel, own.parameters);
  };
  return emulator::launch(*config, {call, &bound});
}

// Launching on the caller's stream, and the index arithmetic of a grid.
#pragma once

#include <algorithm>

#include "common/arithmetic.h"
#include "cuda/errors.h"

#define OPSPEC_KERNEL __global__ __launch_bounds__(kThreads) void
#define OPSPEC_DEVICE __device__ __forceinline__

namespace opspec::cuda {

constexpr int kThreads = 256, kWarp = 32;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int ceil_log2(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }

OPSPEC_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Division by multiplication (Granlund and Montgomery), as a GPU has no integer divider.
// Exact for every numerator from 0 to 2^63 - 1.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(std::max<int64_t>(value, 1)), shift_(ceil_log2(value_)) {
    const uint64_t excess = (uint64_t{1} << shift_) - value_;
    magic_ = uint64_t((static_cast<unsigned __int128>(excess) << 64) / value_) + 1;
  }

  OPSPEC_INLINE int64_t value() const { return value_; }
  OPSPEC_DEVICE int64_t quotient(int64_t n) const { return (__umul64hi(n, magic_) + n) >> shift_; }

  // Leaves the quotient in `n` and returns the remainder.
  OPSPEC_DEVICE int64_t peel(int64_t& n) const {
    const int64_t whole = n;
    n = quotient(whole);
    return whole - n * value_;
  }

 private:
  int64_t value_;
  int shift_;
  uint64_t magic_;
};

struct Grid {
  int64_t blocks;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, const Context& context,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("there are too many channels");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  context.launched = true;
}

// The grid for `for_each_item`: a thread an item, up to several waves of blocks.
inline Grid item_grid(int64_t items) {
  constexpr int kBlocksPerProcessor = 64;
  int device, processors;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device),
        "counting the device's multiprocessors");
  return {least(ceil_div(items, kThreads), processors * kBlocksPerProcessor)};
}

template <class Body>
OPSPEC_DEVICE void for_each_item(int64_t items, Body body) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < items; i += step) body(i);
}

}  // namespace opspec::cuda

// What a device implements: one function a kernel, on arguments that are already checked.
// Data pointers are dense and row-major; an absent or unwanted tensor is null.
#pragma once

#include <cstdint>

#include "opspec_abi.h"

namespace opspec {

using std::int64_t;

// y = hswish(x), or with `grad` the input gradient.
struct HswishArgs {
  OpspecDtype dtype;
  int64_t size;
  const void* x;
  const void* grad;
  void* out;
};

enum class PadMode { kConstant, kReflect, kEdge, kWrap };

// Neighbouring unpadded axes are merged, and the trailing ones become `block`; rank is at least 1.
// Forward reads `plain` and writes `padded`. Backward does the reverse, with their gradients.
struct PadArgs {
  OpspecDtype dtype;
  PadMode mode;
  double value;
  int rank;
  int64_t plain_shape[OPSPEC_MAX_RANK], padded_shape[OPSPEC_MAX_RANK], before[OPSPEC_MAX_RANK];
  int64_t block;
  void* plain;
  void* padded;
};

// Tap t of output o reads input o * stride - before + t * dilation.
struct WindowAxis {
  int64_t in, out, kernel, stride, dilation, before;
};

// `index` holds each maximum's row-major position in its window, as uint8 or int32. Backward reads
// `y` and `index` and writes `x`, both gradients, and must survive any value in `index`.
struct PoolArgs {
  OpspecDtype dtype, index_dtype;
  bool channels_last;
  int64_t batch, channels;
  WindowAxis h, w;
  void* x;
  void* y;
  void* index;
};

struct ConvArgs {
  OpspecDtype dtype;
  bool channels_last;
  int64_t batch, in_channels, out_channels, groups;
  WindowAxis h, w;
  const void *x, *weight, *bias, *grad;
  void *y, *dx, *dweight, *dbias;
};

// kPlain is batch_norm. The others are inplace_abn, whose scale is abs(weight) + eps.
enum class NormKind { kPlain, kIdentity, kLeakyRelu, kElu };

// A per-channel vector, of any floating dtype.
struct PerChannel {
  void* data;
  OpspecDtype dtype;
};

// `x` is (outer, channels, inner). `stats`, `moments`, `sums` and `means` are (rows, channels) in
// the summing type: float64 for float64, otherwise float32.
struct NormArgs {
  OpspecDtype dtype;
  NormKind kind;
  bool training, unbiased;
  double eps, momentum, activation_param;
  int64_t outer, channels, inner;
  const void* x;  // In backward, y unless the kind is kPlain.
  const void* grad;
  void* out;  // y, which may be x itself; in backward, dx.
  PerChannel weight, bias, running_mean, running_var;
  PerChannel new_mean, new_var, dweight, dbias;
  void* stats;        // The mean and biased variance used: forward writes them, backward reads.
  void* moments;      // Count, mean and the sum of squared deviations; zeros for an empty x.
  void* sums;         // The sums of dz and dz * normalised, dz being the pre-activation's gradient.
  const void* means;  // `sums` over all shards, divided by the count over all shards.
};

struct Context {
  // When set, the kernel must only store its need in scratch_bytes. Data pointers are then not
  // valid, but still null exactly where a tensor is absent.
  bool sizing;
  int device_index;
  void* stream;
  void* scratch;
  int64_t scratch_bytes;
  mutable bool launched = false;  // Whether a GPU has been given any work.
};

template <class Args>
using Kernel = void (*)(const Args&, Context&);

// A null entry is a kernel that the device lacks. Kernels report failure by throwing.
struct Kernels {
  Kernel<HswishArgs> hswish, hswish_grad;
  Kernel<PadArgs> pad, pad_grad;
  Kernel<PoolArgs> max_pool2d, max_pool2d_grad;
  Kernel<ConvArgs> conv2d, conv2d_grad;
  Kernel<NormArgs> norm, norm_grad, norm_moments, norm_grad_sums, norm_grad_apply;
};

}  // namespace opspec

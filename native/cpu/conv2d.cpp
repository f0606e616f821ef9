#include "cpu/conv2d.h"

#include "cpu/images.h"
#include "cpu/table.h"
#include "cpu/window_links.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

bool is_depthwise(const ConvArgs& a) {
  return a.groups > 1 && a.groups == a.in_channels && a.groups == a.out_channels;
}

// The same convolution with each plane as one row, which can be cut anywhere.
ConvArgs flattened_if_pointwise(ConvArgs a) {
  if (!is_pointwise(a)) return a;
  a.w.in = a.w.out = a.h.in * a.w.in;
  a.h.in = a.h.out = 1;
  return a;
}

template <class T>
bool all_finite(const T* values, int64_t size) {
  Ints<T> found{};
  for_each_vector<T>(size, [&](int64_t i, auto n) OPSPEC_LAMBDA {
    const Vec<T> zero_or_nan = load(values + i, n) * Sum<T>(0);
    found |= (Ints<T>)zero_or_nan;
  });
  const Sum<T> sum = sum_lanes<Sum<T>>((Vec<T>)found);
  return sum == sum;
}

// With channels first, whether to transpose blocks and sum `depth` terms into lanes of `channels`.
// That spares a k x k kernel from unfolding its input k^2 times, but the weights must be packed.
bool interleaving_pays(const ConvArgs& a, int64_t channels, int64_t depth) {
  if (a.h.kernel * a.w.kernel == 1) return false;
  const auto is_sparse = [](const WindowAxis& axis) {
    return axis.stride > axis.kernel || extent_of(axis) > 2 * axis.kernel + axis.in / 4;
  };
  if (is_sparse(a.h) || is_sparse(a.w)) return false;
  const int64_t area = a.h.out * a.w.out;
  if (area < kLanes<float>) return true;
  const bool fills_lanes = 8 * round_up(channels, kLanes<float>) <= 9 * channels;
  return fills_lanes && depth >= 128 && a.batch * area >= 2 * channels;
}

// Gathering gives every input every tap of its phase, whether or not an output is there. That is
// wasteful for a kernel near the image's size, and would spread a non-finite weight to inputs that
// it never touched. With few channels it also leaves most of a vector empty.
bool gathering_suits(const ConvArgs& a) {
  const int64_t channels = a.in_channels / a.groups, taps = a.h.kernel * a.w.kernel;
  const double gathered = double(ceil_div(a.h.in, a.h.stride)) * ceil_div(a.w.in, a.w.stride);
  if (gathered > 1.5 * a.h.out * a.w.out || channels <= kLanes<float> / 2) return false;
  if (!a.channels_last && !interleaving_pays(a, channels, a.out_channels / a.groups * taps)) {
    return false;
  }
  return is_pointwise(a) || with_element_type(a.dtype, [&](auto element) {
           return all_finite(static_cast<const decltype(element)*>(a.weight),
                             a.out_channels * channels * taps);
         });
}

bool filters_are_lanes(const ConvArgs& a) {
  const int64_t depth = a.in_channels / a.groups * a.h.kernel * a.w.kernel;
  return a.channels_last || interleaving_pays(a, a.out_channels / a.groups, depth);
}

template <class S>
void bias_grad(const ConvArgs& a) {
  constexpr int64_t kRun = 512, kChannels = 16;
  const auto grad = Images<S>::output(a, a.grad);
  const int64_t pixels = a.batch * a.h.out * a.w.out;
  const Pieces pieces(a.out_channels, kChannels, kChannels);
  parallel_for(pieces.count, pixels * pieces.longest, [&](int64_t piece) {
    const Span channels = pieces[piece];
    const Buffer<S> tile(kChannels * kRun);
    double totals[kChannels] = {};
    for (int64_t pixel = 0; pixel < pixels; pixel += kRun) {
      const int64_t count = min(kRun, pixels - pixel);
      grad.read_planes(pixel, count, channels, tile, kRun);
      for (int64_t c = 0; c < size_of(channels); ++c) {
        Vec<S> sum{};
        for_each_vector<S>(
            count, [&](int64_t i, auto n) OPSPEC_LAMBDA { sum += load(tile + c * kRun + i, n); });
        totals[c] += sum_lanes<S>(sum);
      }
    }
    for (int64_t c = 0; c < size_of(channels); ++c) tile[c] = totals[c];
    PixelMatrix<S>::vector(a.dtype, a.dbias).write(channels.begin, 1, size_of(channels), tile, 0);
  });
}

}  // namespace

void conv2d(const ConvArgs& given, Context&) {
  if (given.batch == 0) return;
  if (is_depthwise(given)) return depthwise(given);
  const ConvArgs a = flattened_if_pointwise(given);
  filters_are_lanes(a) ? interleaved_conv2d(a) : planar_conv2d(a);
}

void conv2d_grad(const ConvArgs& given, Context&) {
  if (is_depthwise(given)) return depthwise_grad(given);
  const ConvArgs a = flattened_if_pointwise(given);
  if (a.dbias) with_summing_type(a.dtype, [&](auto sum) { bias_grad<decltype(sum)>(a); });
  if (a.dweight) {
    const bool interleaves = a.batch > 0 && filters_are_lanes(a) && !is_pointwise(a);
    interleaves ? interleaved_weight_grad(a) : planar_weight_grad(a);
  }
  if (a.dx && a.batch * a.h.in * a.w.in > 0) {
    gathering_suits(a) ? interleaved_input_grad(a) : planar_input_grad(a);
  }
}

}  // namespace opspec::cpu::OPSPEC_TARGET

// Tensors of any dtype and layout, as the convolutions read and write them: a tile at a time.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/transpose.h"

namespace opspec::cpu::OPSPEC_TARGET {

// A tensor of any dtype whose element (pixel, channel) is found by two strides, one of them 1.
// Tiles are the kernels' side of it: summing type, a pixel a row.
template <class S>
struct PixelMatrix {
  OpspecDtype dtype;
  void* data;
  int64_t pixel_stride, channel_stride;

  // One pixel's channels, such as a bias.
  static PixelMatrix vector(OpspecDtype dtype, const void* values) {
    return {dtype, const_cast<void*>(values), 0, 1};
  }

  // Whether the elements are of the summing type, so that kernels can work on them in place.
  bool holds_sums() const { return dtype >= OPSPEC_FLOAT32; }
  S* sums() const { return static_cast<S*>(data); }

  PixelMatrix transposed() const { return {dtype, data, channel_stride, pixel_stride}; }

  void read(int64_t offset, int64_t pixels, int64_t channels, S* tile, int64_t pitch) const {
    with_pointer(offset, [&](const auto* from) {
      if (channel_stride == 1) return copy_rows(from, pixel_stride, pixels, channels, tile, pitch);
      transpose(from, channel_stride, channels, pixels, tile, pitch);
    });
  }

  void write(int64_t offset, int64_t pixels, int64_t channels, const S* tile, int64_t pitch) const {
    with_pointer(offset, [&](auto* to) {
      if (channel_stride == 1) return copy_rows(tile, pitch, pixels, channels, to, pixel_stride);
      transpose(tile, pitch, pixels, channels, to, channel_stride);
    });
  }

  void foresee(int64_t offset, int64_t pixels, int64_t channels, Lookahead& ahead) const {
    with_pointer(offset, [&](const auto* first) {
      constexpr int64_t kBytes = sizeof *first;
      if (channel_stride == 1) {
        return ahead.add(first, channels * kBytes, pixels, pixel_stride * kBytes);
      }
      ahead.add(first, pixels * kBytes, channels, channel_stride * kBytes);
    });
  }

  template <class Body>
  void with_pointer(int64_t offset, Body body) const {
    if constexpr (sizeof(S) == 4) {
      if (dtype == OPSPEC_FLOAT16) return body(static_cast<Half*>(data) + offset);
      if (dtype == OPSPEC_BFLOAT16) return body(static_cast<Brain*>(data) + offset);
    }
    body(static_cast<S*>(data) + offset);
  }
};

// A batch of images in either layout. Pixels are numbered through the whole batch.
template <class S>
struct Images : PixelMatrix<S> {
  int64_t channels, height, width;

  Images(const ConvArgs& a, const void* values, int64_t c, int64_t h, int64_t w)
      : PixelMatrix<S>{a.dtype, const_cast<void*>(values), a.channels_last || h * w == 1 ? c : 1,
                       a.channels_last ? 1 : h * w},
        channels(c),
        height(h),
        width(w) {}

  static Images input(const ConvArgs& a, const void* values) {
    return {a, values, a.in_channels, a.h.in, a.w.in};
  }
  static Images output(const ConvArgs& a, const void* values) {
    return {a, values, a.out_channels, a.h.out, a.w.out};
  }

  int64_t offset_of(int64_t pixel, int64_t channel) const {
    const int64_t area = height * width;
    return pixel / area * area * channels + pixel % area * this->pixel_stride +
           channel * this->channel_stride;
  }

  // Calls body(offset, pixels done, pixels) for each image's share of a run of pixels.
  template <class Body>
  void for_each_image(int64_t pixel, int64_t count, int64_t channel, Body body) const {
    if (count <= 0) return;
    // With channels last, each image follows on from the one before.
    if (this->channel_stride == 1) return body(offset_of(pixel, channel), 0, count);
    const int64_t area = height * width;
    int64_t first = pixel % area, start = (pixel - first) * channels + channel * area;
    for (int64_t done = 0, run; done < count; done += run, first = 0, start += area * channels) {
      run = min(count - done, area - first);
      body(start + first, done, run);
    }
  }

  void read_pixels(int64_t pixel, int64_t count, int64_t channel, int64_t depth, S* tile,
                   int64_t pitch) const {
    for_each_image(pixel, count, channel, [&](int64_t offset, int64_t done, int64_t run) {
      this->read(offset, run, depth, tile + done * pitch, pitch);
    });
  }

  void write_pixels(int64_t pixel, int64_t count, int64_t channel, int64_t depth, const S* tile,
                    int64_t pitch) const {
    for_each_image(pixel, count, channel, [&](int64_t offset, int64_t done, int64_t run) {
      this->write(offset, run, depth, tile + done * pitch, pitch);
    });
  }

  // As read_pixels and write_pixels, for a tile that has a channel a row.
  void read_planes(int64_t pixel, int64_t count, Span planes, S* tile, int64_t pitch) const {
    for_each_image(pixel, count, planes.begin, [&](int64_t offset, int64_t done, int64_t run) {
      this->transposed().read(offset, size_of(planes), run, tile + done, pitch);
    });
  }

  void write_planes(int64_t pixel, int64_t count, Span planes, const S* tile, int64_t pitch) const {
    for_each_image(pixel, count, planes.begin, [&](int64_t offset, int64_t done, int64_t run) {
      this->transposed().write(offset, size_of(planes), run, tile + done, pitch);
    });
  }

  void foresee(int64_t pixel, int64_t count, Span planes, Lookahead& ahead) const {
    for_each_image(pixel, count, planes.begin, [&](int64_t offset, int64_t, int64_t run) {
      PixelMatrix<S>::foresee(offset, run, size_of(planes), ahead);
    });
  }
};

// Calls body with a value of the dtype's summing type.
template <class Body>
void with_summing_type(OpspecDtype dtype, Body body) {
  if (dtype == OPSPEC_FLOAT64) return body(double{});
  body(float{});
}

}  // namespace opspec::cpu::OPSPEC_TARGET

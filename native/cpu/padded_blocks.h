// The pixels that a block's windows read, as the interleaved convolutions want them: in the summing
// type, with their channels last and their zero padding in memory.
#pragma once

#include <new>

#include "cpu/blocks.h"
#include "cpu/images.h"
#include "cpu/window_links.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Rows and columns may lie outside the image.
struct Region {
  Span images, rows, columns, channels;
};

// From the first tap of the first output to the last tap of the last.
inline Span reach_of(const WindowAxis& axis, Span outputs) {
  return {outputs.begin * axis.stride - axis.before,
          (outputs.end - 1) * axis.stride - axis.before + extent_of(axis)};
}

inline Region region_read_by(const ConvArgs& a, const Block& block, Span channels) {
  return {block.images, reach_of(a.h, block.rows), reach_of(a.w, block.columns), channels};
}

// Blocks long enough to reuse a panel of weights, whose regions still fit the second cache.
template <class S>
int64_t block_pixels_for(int64_t values_a_pixel) {
  return min(max((256 << 10) / sizeof(S) / values_a_pixel, 128), 448);
}

template <class S>
class PaddedBlocks {
 public:
  // No region is larger than `largest`. With `in_place`, the tensor itself serves.
  PaddedBlocks(const Images<S>& images, const Region& largest, bool in_place)
      : column_stride(in_place ? images.channels : pixel_pitch(size_of(largest.channels))),
        row_stride(times(column_stride, in_place ? images.width : size_of(largest.columns))),
        image_stride(times(row_stride, in_place ? images.height : size_of(largest.rows))),
        buffer_size(in_place ? 0 : times(image_stride, size_of(largest.images))),
        images_(images),
        in_place_(in_place) {}

  // Whether the tensor already has the wanted form, for all that is read of it.
  static bool serves(const Images<S>& images, Span rows, Span columns) {
    return images.channel_stride == 1 && images.holds_sums() && rows.begin >= 0 &&
           rows.end <= images.height && columns.begin >= 0 && columns.end <= images.width;
  }

  // Returns the region's first value.
  const S* stage(const Region& region, S* buffer) const {
    if (in_place_) {
      return images_.sums() + region.images.begin * image_stride + region.rows.begin * row_stride +
             region.columns.begin * column_stride + region.channels.begin;
    }
    const Span columns = overlap(region.columns, {0, images_.width});
    const int64_t length = size_of(region.columns) * column_stride;
    const int64_t first = (columns.begin - region.columns.begin) * column_stride;
    const int64_t last = first + size_of(columns) * column_stride;
    for (int64_t image = region.images.begin; image < region.images.end; ++image) {
      S* to = buffer + (image - region.images.begin) * image_stride;
      for (int64_t row = region.rows.begin; row < region.rows.end; ++row, to += row_stride) {
        if (row < 0 || row >= images_.height || size_of(columns) == 0) {
          fill(to, length, S(0));
          continue;
        }
        fill(to, first, S(0));
        images_.read_pixels(pixel_at(image, row, columns.begin), size_of(columns),
                            region.channels.begin, size_of(region.channels), to + first,
                            column_stride);
        fill(to + last, length - last, S(0));
      }
    }
    return buffer;
  }

  void foresee(const Region& region, Lookahead& ahead) const {
    const Span rows = overlap(region.rows, {0, images_.height});
    const Span columns = overlap(region.columns, {0, images_.width});
    if (size_of(rows) == 0 || size_of(columns) == 0) return;
    const int64_t first = pixel_at(region.images.begin, rows.begin, columns.begin);
    const int64_t last = pixel_at(region.images.end - 1, rows.end - 1, columns.end);
    images_.foresee(first, last - first, region.channels, ahead);
  }

  // Where the window of each of a block's outputs starts, within its region.
  void find_corners(const ConvArgs& a, const Block& block, int64_t* to) const {
    for (int64_t image = 0; image < size_of(block.images); ++image) {
      for (int64_t row = 0; row < size_of(block.rows); ++row) {
        const int64_t start = image * image_stride + row * a.h.stride * row_stride;
        for (int64_t column = 0; column < size_of(block.columns); ++column) {
          *to++ = start + column * a.w.stride * column_stride;
        }
      }
    }
  }

  int64_t offset_of_tap(const ConvArgs& a, int64_t tap) const {
    return tap / a.w.kernel * a.h.dilation * row_stride +
           tap % a.w.kernel * a.w.dilation * column_stride;
  }

  const int64_t column_stride, row_stride, image_stride, buffer_size;

 private:
  // Padding and strides can be so large that no memory could hold a region.
  static int64_t times(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) throw std::bad_alloc();
    return product;
  }

  static int64_t pixel_pitch(int64_t channels) {
    return channels < 64 ? channels : pitch_for<S>(channels);
  }

  int64_t pixel_at(int64_t image, int64_t row, int64_t column) const {
    return (image * images_.height + row) * images_.width + column;
  }

  const Images<S> images_;
  const bool in_place_;
};

}  // namespace opspec::cpu::OPSPEC_TARGET

// Cuts a batch of images into blocks of pixels that fit the cache.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Consecutive pixels: whole images, whole rows of one, or part of one row.
struct Block {
  Span images, rows, columns;
  int64_t first, pixels;  // Numbered through the whole batch.
};

class Blocks {
 public:
  Blocks(int64_t batch, int64_t height, int64_t width, int64_t most_pixels)
      : images(batch, most_pixels / max(1, height * width)),
        rows(height, most_pixels / max(1, width)),
        columns(width, most_pixels, 2 * kLanes<float>),
        height_(height),
        width_(width) {}

  int64_t in_an_image() const { return rows.count * columns.count; }
  int64_t count() const { return images.count * in_an_image(); }
  int64_t most_pixels() const { return images.longest * rows.longest * columns.longest; }

  Block operator[](int64_t i) const {
    const Span n = images[i / in_an_image()], h = rows[i / columns.count % rows.count];
    const Span w = columns[i % columns.count];
    return {n, h, w, (n.begin * height_ + h.begin) * width_ + w.begin,
            size_of(n) * size_of(h) * size_of(w)};
  }

  const Pieces images, rows, columns;

 private:
  const int64_t height_, width_;
};

}  // namespace opspec::cpu::OPSPEC_TARGET

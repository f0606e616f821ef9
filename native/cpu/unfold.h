// Moves between planes and their patch matrix, whose rows are terms (channel, tap) and whose
// columns are a block of output pixels. Only a cache-sized piece of that matrix ever exists.
#pragma once

#include "cpu/blocks.h"
#include "cpu/conv2d.h"
#include "cpu/images.h"
#include "cpu/window_links.h"

namespace opspec::cpu::OPSPEC_TARGET {

// The even lanes of two vectors, the second of which starts one element early.
template <int kCount>
struct EvenLanesOfOverlap {
  static constexpr int lane(int i) { return 2 * i + (2 * i >= kCount); }
};

// to[i] = from[i * stride]
template <class T>
OPSPEC_INLINE void gather_run(const T* from, int64_t stride, int64_t size, Sum<T>* to) {
  constexpr int kStep = kLanes<T>;
  if (stride == 1) return convert(from, size, to);
  if (stride != 2 || size < kStep) {
    for (int64_t i = 0; i < size; ++i) to[i] = load_one(from + i * stride);
    return;
  }
  for (int64_t next = 0; next < size; next += kStep) {
    const int64_t i = min(next, size - kStep);
    const T* pair = from + 2 * i;
    store(to + i, shuffle<EvenLanesOfOverlap<kStep>>(load(pair), load(pair + kStep - 1)));
  }
}

// to[i * stride] += from[i]
template <class S>
OPSPEC_INLINE void scatter_run(const S* from, int64_t size, S* to, int64_t stride) {
  constexpr int kStep = kLanes<S>;
  if (stride == 1) return accumulate(from, size, to);
  int64_t i = 0;
  for (; stride == 2 && i + kStep < size; i += kStep) {
    const Vec<S> values = load(from + i);
    S *low = to + 2 * i, *high = low + kStep;
    store(low, load(low) + shuffle<Interleave<kStep, 0>>(values, Vec<S>{}));
    store(high, load(high) + shuffle<Interleave<kStep, 1>>(values, Vec<S>{}));
  }
  for (; i < size; ++i) to[i * stride] += from[i];
}

template <class S>
class PatchMatrix {
 public:
  static PatchMatrix of_input(const ConvArgs& a, const void* values) {
    return {Images<S>::input(a, values), a.h, a.w, is_pointwise(a)};
  }
  // The output's planes as they are: a term is a channel.
  static PatchMatrix of_output(const ConvArgs& a, const void* values) {
    const auto identity = [](int64_t size) { return WindowAxis{size, size, 1, 1, 1, 0}; };
    return {Images<S>::output(a, values), identity(a.h.out), identity(a.w.out), true};
  }

  void unfold(const Block& block, Span terms, S* tile, int64_t pitch) const {
    if (pointwise_) return images.read_planes(block.first, block.pixels, terms, tile, pitch);
    const int64_t width = size_of(block.columns), size = size_of(block.rows) * width;
    const int64_t image_size = images.channels * area(), stride = w_.stride, step = row_step();
    images.with_pointer(block.images.begin * image_size, [&](const auto* planes) {
      for_each_term(block, terms, [&](int64_t term, int64_t channel, Reads reads) OPSPEC_LAMBDA {
        for (int64_t image = 0; image < size_of(block.images); ++image) {
          const auto* from = planes + image * image_size + channel * area() + reads.source;
          S* to = tile + (term - terms.begin) * pitch + image * size;
          if (is_one_run(width)) {
            convert(from, reads.last - reads.first, to + reads.first);
          } else {
            for (int64_t row = 0; row < reads.rows; ++row) {
              gather_run(from + row * step, stride, reads.length, to + reads.first + row * width);
            }
          }
          fill(to, reads.first, S(0));
          clear_gaps(reads, width, to);
          fill(to + reads.last, size - reads.last, S(0));
        }
      });
    });
  }

  // Adds the tile, which it spoils, to the pixels that its terms read. `planes` is the block's
  // first image from `first_channel` on. Blocks and terms must come in order: a row of a plane is
  // cleared when it is first reached.
  void fold(const Block& block, Span terms, S* tile, int64_t pitch, S* planes,
            int64_t first_channel, int64_t image_size) const {
    const int64_t width = size_of(block.columns), size = size_of(block.rows) * width;
    const int64_t stride = w_.stride, step = row_step();
    const Span fresh = first_reached(block);
    for_each_term(block, terms, [&](int64_t term, int64_t channel, Reads reads) OPSPEC_LAMBDA {
      for (int64_t image = 0; image < size_of(block.images); ++image) {
        S* plane = planes + image * image_size + (channel - first_channel) * area();
        S *from = tile + (term - terms.begin) * pitch + image * size, *to = plane + reads.source;
        if (term == channel * taps) fill(plane + fresh.begin, size_of(fresh), S(0));
        if (is_one_run(width)) {
          clear_gaps(reads, width, from);
          accumulate(from + reads.first, reads.last - reads.first, to);
        } else {
          for (int64_t row = 0; row < reads.rows; ++row) {
            scatter_run(from + reads.first + row * width, reads.length, to + row * step, stride);
          }
        }
      }
    });
  }

  // Lists the pixels that unfold or fold will touch.
  void foresee(const Block& block, Span terms, Lookahead& ahead) const {
    const Span channels{terms.begin / taps, ceil_div(terms.end, taps)};
    const Span rows = inputs_reached(h_, block.rows), columns = inputs_reached(w_, block.columns);
    if (size_of(rows) == 0) return;
    const int64_t first = rows.begin * w_.in + columns.begin;
    const int64_t last =
        (size_of(block.images) - 1) * area() + (rows.end - 1) * w_.in + columns.end;
    images.foresee(block.images.begin * area() + first, last - first, channels, ahead);
  }

  const Images<S> images;
  const int64_t taps;

 private:
  // The part of one term's row of the matrix, for one image, that lies inside the plane: `rows`
  // runs of `length`, within [first, last). The first value is at `source` in the plane.
  struct Reads {
    int64_t rows, length, first, last, source;
  };

  PatchMatrix(const Images<S>& values, const WindowAxis& h, const WindowAxis& w, bool pointwise)
      : images(values),
        taps(h.kernel * w.kernel),
        h_(h),
        w_(w),
        pointwise_(pointwise),
        inside_(h.kernel + w.kernel) {
    for (int64_t i = 0; i < h.kernel; ++i) inside_[i] = outputs_inside(h, i);
    for (int64_t j = 0; j < w.kernel; ++j) inside_[h.kernel + j] = outputs_inside(w, j);
  }

  int64_t area() const { return h_.in * w_.in; }
  int64_t row_step() const { return h_.stride * w_.in; }
  bool is_one_run(int64_t width) const { return w_.stride == 1 && row_step() == width; }

  // The pixels of a plane that the blocks before this one have not cleared, and the next need not.
  Span first_reached(const Block& block) const {
    const auto edge = [&](int64_t row) {
      return row == 0 ? 0 : row == h_.out ? area() : inputs_reached(h_, {0, row}).end * w_.in;
    };
    return block.columns.begin ? Span{} : Span{edge(block.rows.begin), edge(block.rows.end)};
  }

  static OPSPEC_INLINE void clear_gaps(const Reads& reads, int64_t width, S* row) {
    for (int64_t gap = reads.length; reads.rows > 1 && gap < width; ++gap) {
      for (int64_t at = reads.first + gap; at < reads.last; at += width) row[at] = 0;
    }
  }

  template <class Visit>
  OPSPEC_INLINE void for_each_term(const Block& block, Span terms, Visit visit) const {
    const int64_t width = size_of(block.columns);
    int64_t channel = terms.begin / taps, i = terms.begin % taps / w_.kernel;
    for (int64_t term = terms.begin, j = term % w_.kernel; term < terms.end; ++term) {
      const Span rows = overlap(inside_[i], block.rows);
      const Span columns = overlap(inside_[h_.kernel + j], block.columns);
      Reads reads{};
      if (size_of(rows) > 0 && size_of(columns) > 0) {
        const int64_t top = rows.begin * h_.stride - h_.before + i * h_.dilation;
        const int64_t left = columns.begin * w_.stride - w_.before + j * w_.dilation;
        const int64_t first =
            (rows.begin - block.rows.begin) * width + columns.begin - block.columns.begin;
        reads = {size_of(rows), size_of(columns), first,
                 first + (size_of(rows) - 1) * width + size_of(columns), top * w_.in + left};
      }
      visit(term, channel, reads);
      if (++j < w_.kernel) continue;
      j = 0;
      if (++i == h_.kernel) i = 0, ++channel;
    }
  }

  const WindowAxis h_, w_;
  const bool pointwise_;
  const Buffer<Span> inside_;  // For each row of taps, then each column: its outputs_inside.
};

}  // namespace opspec::cpu::OPSPEC_TARGET

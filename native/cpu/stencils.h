// Cuts the pixels that a sliding window writes into boxes whose pixels all have the same taps
// inside the source. Nothing is padded, so only true terms are formed.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Along one axis: runs of evenly spaced targets, each of which reads evenly spaced sources.
class AxisRuns {
 public:
  struct Run {
    int64_t target, count;      // The first target.
    int64_t source, tap, taps;  // What the first target reads first.
  };

  // The targets are the outputs, or `backward` the inputs.
  AxisRuns(const WindowAxis& axis, bool backward) : runs_(backward ? axis.in : axis.out) {
    if (!backward) {
      source_step = axis.stride, tap_source_step = axis.dilation;
      add_runs(axis, 0, 0);
      return;
    }
    // Inputs that are equal modulo the stride are an unstrided window over the outputs.
    const int64_t common = greatest_common_divisor(axis.stride, axis.dilation);
    const int64_t period = axis.stride / common;
    target_step = axis.stride, tap_step = -period, tap_source_step = axis.dilation / common;
    for (int64_t phase = 0; phase < min(axis.stride, axis.in); ++phase) {
      int64_t last = axis.kernel - 1;
      while (last >= 0 && (phase + axis.before - last * axis.dilation) % axis.stride) --last;
      add_runs({axis.out, ceil_div(axis.in - phase, axis.stride), last < 0 ? 0 : last / period + 1,
                1, tap_source_step, (last * axis.dilation - phase - axis.before) / axis.stride},
               phase, last);
    }
  }

  const Run* begin() const { return runs_; }
  const Run* end() const { return runs_ + count_; }

  Run clipped(Run run, Span targets) const {
    const Span kept =
        steps_inside(run.target - targets.begin, target_step, run.count, size_of(targets));
    return {run.target + kept.begin * target_step, size_of(kept),
            run.source + kept.begin * source_step, run.tap, run.taps};
  }

  // From one target of a run to the next, and from one of its taps to the next.
  int64_t target_step = 1, source_step = 1, tap_step = 1, tap_source_step = 1;

 private:
  static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
  }

  void add_runs(const WindowAxis& axis, int64_t first_target, int64_t first_tap) {
    Span previous{-1, -1};
    for (int64_t i = 0; i < axis.out; ++i) {
      const Span taps = taps_inside(axis, i);
      if (taps.begin != previous.begin || taps.end != previous.end) {
        runs_[count_++] = {first_target + i * target_step, 0,
                           i * axis.stride - axis.before + taps.begin * axis.dilation,
                           first_tap + taps.begin * tap_step, size_of(taps)};
      }
      ++runs_[count_ - 1].count;
      previous = taps;
    }
  }

  Buffer<Run> runs_;
  int64_t count_ = 0;
};

// Where a band of pixels lies in memory, in elements. It starts at `first_row` of its first image.
struct BandLayout {
  int64_t first_row, pixel, row, image;
};

// A source pixel, as an offset from its box's, and the tap that reads it.
struct Term {
  int64_t offset, tap;
};

struct Box {
  struct Side {
    int64_t count, source_step, target_step;
  };

  int64_t source, target;
  Side along, across, outer;  // `along` is the side to keep in registers.
  const Term *first_term, *last_term;
};

constexpr int kMostPixels = 8;

template <int kCount = kMostPixels, class Visit>
OPSPEC_INLINE void with_pixel_count(int64_t count, Visit visit) {
  if (count == kCount) return visit(std::integral_constant<int, kCount>{});
  if constexpr (kCount > 1) with_pixel_count<kCount - 1>(count, visit);
}

// Calls visit(source, target, how many) for each few pixels along the box.
template <class Visit>
OPSPEC_INLINE void for_each_few_pixels(const Box& box, Visit visit) {
  const Box::Side along = box.along, across = box.across, outer = box.outer;
  for (int64_t i = 0; i < outer.count; ++i) {
    for (int64_t j = 0; j < across.count; ++j) {
      int64_t source = box.source + i * outer.source_step + j * across.source_step;
      int64_t target = box.target + i * outer.target_step + j * across.target_step;
      for (int64_t left = along.count, count; left > 0; left -= count) {
        count = left <= kMostPixels ? left : min(kMostPixels, left / 2);
        with_pixel_count(count, [&](auto few) OPSPEC_LAMBDA { visit(source, target, few); });
        source += count * along.source_step, target += count * along.target_step;
      }
    }
  }
}

class Stencils {
 public:
  Stencils(const WindowAxis& h, const WindowAxis& w, bool backward)
      : rows_(h, backward), columns_(w, backward), kernel_width_(w.kernel) {}

  // Calls visit(box) until the target's `rows` of `images` images are covered. `terms` has room
  // for every tap.
  template <class Visit>
  void for_each_box(int64_t images, Span rows, BandLayout source, BandLayout target, Term* terms,
                    Visit visit) const {
    for (const AxisRuns::Run& whole : rows_) {
      const AxisRuns::Run row = rows_.clipped(whole, rows);
      if (row.count == 0) continue;
      for (const AxisRuns::Run& column : columns_) {
        Term* term = terms;
        for (int64_t i = 0; i < row.taps; ++i) {
          for (int64_t j = 0; j < column.taps; ++j) {
            *term++ = {i * rows_.tap_source_step * source.row +
                           j * columns_.tap_source_step * source.pixel,
                       (row.tap + i * rows_.tap_step) * kernel_width_ + column.tap +
                           j * columns_.tap_step};
          }
        }
        const int64_t corner =
            (row.source - source.first_row) * source.row + column.source * source.pixel;
        Box box{corner,
                (row.target - target.first_row) * target.row + column.target * target.pixel,
                {column.count, columns_.source_step * source.pixel,
                 columns_.target_step * target.pixel},
                {row.count, rows_.source_step * source.row, rows_.target_step * target.row},
                {images, source.image, target.image},
                terms,
                term};
        prefer_longer(box.along, box.across);
        prefer_longer(box.along, box.outer);
        visit(box);
      }
    }
  }

 private:
  static void prefer_longer(Box::Side& along, Box::Side& other) {
    if (along.count >= kMostPixels || along.count >= other.count) return;
    const Box::Side shorter = along;
    along = other, other = shorter;
  }

  const AxisRuns rows_, columns_;
  const int64_t kernel_width_;
};

}  // namespace opspec::cpu::OPSPEC_TARGET

// dx, gathered. Input positions that are equal modulo the stride are read by the same taps, so
// each such phase is an unstrided convolution of the gradient, and no product is spent on holes.
#include "cpu/conv2d.h"
#include "cpu/gemm.h"
#include "cpu/padded_blocks.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

// Input position phase + i * stride is read through `tap` by output i + shift.
struct PhaseTap {
  int64_t tap, shift;
};

struct Phases {
  explicit Phases(const WindowAxis& axis)
      : count(min(axis.stride, axis.in)),
        stride(axis.stride),
        taps(count, axis.kernel, [&](auto add) {
          for (int64_t tap = 0; tap < axis.kernel; ++tap) {
            const int64_t at = tap * axis.dilation - axis.before;
            const int64_t phase = (at % axis.stride + axis.stride) % axis.stride;
            if (phase < axis.in) add(phase, PhaseTap{tap, (phase - at) / axis.stride});
          }
        }) {
    for (int64_t phase = 0; phase < count; ++phase) {
      for (const PhaseTap tap : taps[phase]) {
        shifts = {min(shifts.begin, tap.shift), max(shifts.end, tap.shift + 1)};
      }
    }
  }

  // The outputs, real or not, that some inputs gather from.
  Span reach(Span inputs) const {
    return {inputs.begin / stride + shifts.begin, (inputs.end - 1) / stride + shifts.end};
  }

  // As long as the reach of any `inputs` neighbours.
  Span longest_reach(int64_t inputs) const { return reach({stride - 1, stride - 1 + inputs}); }

  int64_t count, stride;
  InverseMap<PhaseTap> taps;
  Span shifts{0, 1};
};

template <class S>
class InputGradient {
 public:
  explicit InputGradient(const ConvArgs& a)
      : a_(a),
        rows_(a.h),
        columns_(a.w),
        blocks_(
            a.batch, a.h.in, a.w.in,
            min(block_pixels_for<S>(a.out_channels) * min(4, rows_.count * columns_.count), 896)),
        grad_(padded_gradient()),
        panels_{a.groups, a.in_channels / a.groups},
        filters_(a.out_channels / a.groups),
        taps_(a.h.kernel * a.w.kernel),
        panel_size_(taps_ * filters_ * panels_.max_width()),
        phase_starts_(rows_.count * columns_.count + 1),
        tap_starts_(taps_),
        tap_steps_(taps_),
        offsets_(taps_ * filters_),
        packed_(panels_.count() * panel_size_) {
    order_terms();
    parallel_for(panels_.count(), panel_size_, [this](int64_t p) { pack(p); });
  }

  void run() const {
    const auto dx = Images<S>::input(a_, a_.dx);
    const Pieces runs = panels_.runs_for(blocks_.count());
    const int64_t most = blocks_.most_pixels();
    const auto work = [&](Tasks& tasks) {
      const Buffer<S> staged(grad_.buffer_size);
      const Buffer<S> tile(most * panels_.max_width()), phase_tile(most * panels_.max_width());
      ByPhase pixels(most);
      Lookahead ahead;
      while (tasks.advance()) {
        const Block block = blocks_[tasks.current() / runs.count];
        const Span run = runs[tasks.current() % runs.count];
        const S* values = grad_.stage(region_of(block), staged);
        sort_by_phase(block, pixels);
        ahead.clear();
        if (tasks.has_next()) grad_.foresee(region_of(blocks_[tasks.next() / runs.count]), ahead);
        for (int64_t p = run.begin; p < run.end; ++p) {
          const auto panel = panels_[p];
          dx.foresee(block.first, block.pixels, {panel.first, panel.first + panel.channels}, ahead);
          compute(p, values, pixels, tile, phase_tile, ahead);
          dx.write_pixels(block.first, block.pixels, panel.first, panel.channels, tile,
                          panel.width);
        }
      }
    };
    share_tasks(blocks_.count() * runs.count, most * runs.longest * panel_size_ / 16, work);
  }

 private:
  // A block's pixels, one phase after another.
  struct ByPhase {
    explicit ByPhase(int64_t most) : corners(most), places(most), phases(most), ends(most) {}

    Buffer<int64_t> corners, places;  // Of each pixel: in the staged gradient, and in the block.
    Buffer<int64_t> phases, ends;
    int64_t phase_count = 0;
  };

  PaddedBlocks<S> padded_gradient() const {
    const auto grad = Images<S>::output(a_, a_.grad);
    return {grad,
            {blocks_.images[0],
             rows_.longest_reach(blocks_.rows.longest),
             columns_.longest_reach(blocks_.columns.longest),
             {0, a_.out_channels}},
            PaddedBlocks<S>::serves(grad, rows_.reach({0, a_.h.in}), columns_.reach({0, a_.w.in}))};
  }

  Region region_of(const Block& block) const {
    return {
        block.images, rows_.reach(block.rows), columns_.reach(block.columns), {0, a_.out_channels}};
  }

  // Numbers the terms (filter, tap) phase by phase.
  void order_terms() {
    for (int64_t tap = 0; tap < taps_; ++tap) tap_starts_[tap] = -1;
    int64_t start = 0;
    for (int64_t phase = 0; phase < rows_.count * columns_.count; ++phase) {
      const auto rows = rows_.taps[phase / columns_.count];
      const auto columns = columns_.taps[phase % columns_.count];
      const int64_t taps = (rows.last - rows.first) * (columns.last - columns.first);
      phase_starts_[phase] = start;
      int64_t term = start;
      for (const PhaseTap row : rows) {
        for (const PhaseTap column : columns) {
          const int64_t tap = row.tap * a_.w.kernel + column.tap;
          const int64_t offset = (row.shift - rows_.shifts.begin) * grad_.row_stride +
                                 (column.shift - columns_.shifts.begin) * grad_.column_stride;
          tap_starts_[tap] = term;
          tap_steps_[tap] = taps;
          for (int64_t f = 0; f < filters_; ++f) offsets_[term + f * taps] = offset + f;
          ++term;
        }
      }
      start += taps * filters_;
    }
    phase_starts_[rows_.count * columns_.count] = start;
  }

  void pack(int64_t p) const {
    const auto panel = panels_[p];
    const PixelMatrix<S> weights{a_.dtype, const_cast<void*>(a_.weight), 1, taps_};
    const Buffer<S> filter(taps_ * panel.width);
    fill(filter.data(), taps_ * panel.width, S(0));
    for (int64_t f = 0; f < filters_; ++f) {
      const int64_t channel = (panel.group * filters_ + f) * panels_.per_group + panel.within;
      weights.read(channel * taps_, taps_, panel.channels, filter, panel.width);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        if (tap_starts_[tap] < 0) continue;
        const int64_t term = tap_starts_[tap] + f * tap_steps_[tap];
        convert(filter + tap * panel.width, panel.width,
                packed_ + p * panel_size_ + term * panel.width);
      }
    }
  }

  void sort_by_phase(const Block& block, ByPhase& pixels) const {
    const int64_t height = size_of(block.rows), width = size_of(block.columns);
    const int64_t down = a_.h.stride, across = a_.w.stride;
    int64_t size = pixels.phase_count = 0;
    for (int64_t top = 0; top < min(down, height); ++top) {
      for (int64_t left = 0; left < min(across, width); ++left) {
        const int64_t ih = block.rows.begin % down + top, iw = block.columns.begin % across + left;
        const int64_t origin = ih / down * grad_.row_stride + iw / across * grad_.column_stride;
        for (int64_t image = 0; image < size_of(block.images); ++image) {
          int64_t start = origin + image * grad_.image_stride;
          for (int64_t i = top; i < height; i += down, start += grad_.row_stride) {
            for (int64_t j = left, at = start; j < width; j += across, at += grad_.column_stride) {
              pixels.corners[size] = at;
              pixels.places[size++] = (image * height + i) * width + j;
            }
          }
        }
        pixels.phases[pixels.phase_count] = ih % down * columns_.count + iw % across;
        pixels.ends[pixels.phase_count++] = size;
      }
    }
  }

  void compute(int64_t p, const S* values, const ByPhase& pixels, S* tile, S* phase_tile,
               Lookahead& ahead) const {
    const auto panel = panels_[p];
    const bool in_order = pixels.phase_count == 1;
    for (int64_t i = 0, first = 0; i < pixels.phase_count; first = pixels.ends[i++]) {
      const int64_t phase = pixels.phases[i], start = phase_starts_[phase];
      const int64_t size = pixels.ends[i] - first;
      multiply<S>(
          {values + panel.group * filters_, pixels.corners + first, offsets_ + start, size,
           phase_starts_[phase + 1] - start, packed_ + p * panel_size_ + start * panel.width,
           in_order ? tile : phase_tile, panel.width, false},
          ahead);
      for (int64_t j = 0; !in_order && j < size; ++j) {
        convert(phase_tile + j * panel.width, panel.width,
                tile + pixels.places[first + j] * panel.width);
      }
    }
  }

  const ConvArgs& a_;
  const Phases rows_, columns_;
  const Blocks blocks_;
  const PaddedBlocks<S> grad_;
  const Panels<S> panels_;
  const int64_t filters_, taps_, panel_size_;
  const Buffer<int64_t> phase_starts_, tap_starts_, tap_steps_, offsets_;
  const Buffer<S> packed_;
};

}  // namespace

void interleaved_input_grad(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) { InputGradient<decltype(sum)>(a).run(); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

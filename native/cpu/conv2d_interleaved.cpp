// y, a block of pixels by a panel of filters at a time. Lanes are neighbouring filters.
#include "cpu/conv2d.h"
#include "cpu/gemm.h"
#include "cpu/padded_blocks.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

template <class S>
void convolve(const ConvArgs& a) {
  const auto x = Images<S>::input(a, a.x), y = Images<S>::output(a, a.y);
  const Blocks blocks(a.batch, a.h.out, a.w.out, block_pixels_for<S>(a.in_channels));
  const auto region_of = [&](int64_t i) { return region_read_by(a, blocks[i], {0, x.channels}); };
  const PaddedBlocks<S> padded(
      x, region_of(0),
      PaddedBlocks<S>::serves(x, reach_of(a.h, {0, a.h.out}), reach_of(a.w, {0, a.w.out})));
  const int64_t channels = a.in_channels / a.groups, taps = a.h.kernel * a.w.kernel;
  const int64_t depth = channels * taps;
  const Buffer<int64_t> offsets(depth);
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t offset = padded.offset_of_tap(a, tap);
    for (int64_t c = 0; c < channels; ++c) offsets[c * taps + tap] = offset + c;
  }

  // Each panel is `depth` rows of weights, then a row of biases.
  const Panels<S> panels{a.groups, a.out_channels / a.groups};
  const int64_t panel_size = (depth + 1) * panels.max_width();
  const Buffer<S> packed(panels.count() * panel_size);
  parallel_for(panels.count(), panel_size, [&](int64_t p) {
    const auto panel = panels[p];
    S* to = packed + p * panel_size;
    if (panel.channels < panel.width) fill(to, panel_size, S(0));
    PixelMatrix<S>{a.dtype, const_cast<void*>(a.weight), 1, depth}.read(
        panel.first * depth, depth, panel.channels, to, panel.width);
    if (!a.bias) return;
    PixelMatrix<S>::vector(a.dtype, a.bias)
        .read(panel.first, 1, panel.channels, to + depth * panel.width, 0);
  });

  const Pieces runs = panels.runs_for(blocks.count());
  const int64_t cost = blocks.most_pixels() * runs.longest * panel_size / 16;
  share_tasks(blocks.count() * runs.count, cost, [&](Tasks& tasks) {
    const Buffer<S> staged(padded.buffer_size), tile(blocks.most_pixels() * panels.max_width());
    const Buffer<int64_t> corners(blocks.most_pixels());
    Lookahead ahead;
    while (tasks.advance()) {
      const Block block = blocks[tasks.current() / runs.count];
      const Span run = runs[tasks.current() % runs.count];
      const S* values = padded.stage(region_of(tasks.current() / runs.count), staged);
      padded.find_corners(a, block, corners);
      ahead.clear();
      if (tasks.has_next()) padded.foresee(region_of(tasks.next() / runs.count), ahead);
      for (int64_t p = run.begin; p < run.end; ++p) {
        const auto panel = panels[p];
        const S* weights = packed + p * panel_size;
        y.foresee(block.first, block.pixels, {panel.first, panel.first + panel.channels}, ahead);
        if (a.bias) {
          copy_rows<S, S>(weights + depth * panel.width, 0, block.pixels, panel.width, tile,
                          panel.width);
        }
        multiply<S>({values + panel.group * channels, corners, offsets, block.pixels, depth,
                     weights, tile, panel.width, a.bias != nullptr},
                    ahead);
        y.write_pixels(block.first, block.pixels, panel.first, panel.channels, tile, panel.width);
      }
    }
  });
}

}  // namespace

void interleaved_conv2d(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) { convolve<decltype(sum)>(a); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

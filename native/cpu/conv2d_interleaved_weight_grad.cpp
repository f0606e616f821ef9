// dweight[(tap, channel), filter] = the sum over pixels of patch * grad. Lanes are filters.
#include "cpu/conv2d.h"
#include "cpu/gemm.h"
#include "cpu/padded_blocks.h"
#include "cpu/shares.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

template <class S>
class WeightGradient {
 public:
  explicit WeightGradient(const ConvArgs& a)
      : a_(a),
        grad_(Images<S>::output(a, a.grad)),
        taps_(a.h.kernel * a.w.kernel),
        panels_{a.groups, a.out_channels / a.groups},
        // Without taps to reuse the staged input, more filters must.
        runs_(panels_.in_a_group(), (taps_ == 1 ? 256 : 64) / kPanelWidth<S>),
        channels_(a.in_channels / a.groups, min(144, max(1, 576 / taps_))),
        blocks_(a.batch, a.h.out, a.w.out, max(a.h.stride, a.w.stride) > 1 ? 128 : 256),
        padded_(Images<S>::input(a, a.x), region_read_by(a, blocks_[0], channels_[0]), false),
        panel_size_(taps_ * channels_.longest * panels_.max_width()),
        tiles_(a.groups * channels_.count * runs_.count),
        shares_(blocks_.count(), tiles_) {}

  void run() const {
    const int64_t size = runs_.longest * panel_size_;
    const auto add_share = [&](Tasks& tasks, const ShareSums<S>& places) {
      const Buffer<S> staged(padded_.buffer_size), tile(blocks_.most_pixels() * kPanelWidth<S>);
      const Buffer<int64_t> corners(blocks_.most_pixels()), offsets(taps_ * channels_.longest);
      Lookahead ahead;
      while (tasks.advance()) {
        const Task task = task_at(tasks.current());
        const int64_t rows = number_terms(size_of(task.channels), offsets);
        S* sums = places.start(tasks.current());
        for (int64_t i = task.blocks.begin; i < task.blocks.end; ++i) {
          const Block block = blocks_[i];
          const S* values = padded_.stage(region_of(task, block), staged);
          padded_.find_corners(a_, block, corners);
          ahead.clear();
          if (i + 1 < task.blocks.end) foresee(task, blocks_[i + 1], ahead);
          for (int64_t p = task.panels.begin; p < task.panels.end; ++p) {
            const auto panel = panels_[p];
            if (panel.channels < panel.width) fill(tile.data(), block.pixels * panel.width, S(0));
            grad_.read_pixels(block.first, block.pixels, panel.first, panel.channels, tile,
                              panel.width);
            multiply<S>(
                {values, offsets, corners, rows, block.pixels, tile,
                 sums + (p - task.panels.begin) * panel_size_, panel.width, true, kPixelsAtOnce},
                ahead);
          }
        }
        if (places.are_totals()) write(task, sums);
      }
    };
    const int64_t pixels = ceil_div(blocks_.count(), shares_.count) * blocks_.most_pixels();
    sum_shares<S>(tiles_, shares_.count, size, (pixels + 16) * size / 16, add_share,
                  [&](int64_t tile, const S* sums) { write(task_at(tile), sums); });
  }

 private:
  // Each pixel of a sum reads another cache line of the input.
  static constexpr int64_t kPixelsAtOnce = 128;

  struct Task {
    int64_t group;
    Span channels, panels, blocks;
  };

  Task task_at(int64_t i) const {
    const int64_t tile = i % tiles_, group = tile / runs_.count / channels_.count;
    return {group, channels_[tile / runs_.count % channels_.count],
            shifted(runs_[tile % runs_.count], group * panels_.in_a_group()), shares_[i / tiles_]};
  }

  Region region_of(const Task& task, const Block& block) const {
    return region_read_by(a_, block,
                          shifted(task.channels, task.group * (a_.in_channels / a_.groups)));
  }

  int64_t number_terms(int64_t channels, int64_t* offsets) const {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t offset = padded_.offset_of_tap(a_, tap);
      for (int64_t c = 0; c < channels; ++c) offsets[tap * channels + c] = offset + c;
    }
    return taps_ * channels;
  }

  void foresee(const Task& task, const Block& block, Lookahead& ahead) const {
    const auto first = panels_[task.panels.begin], last = panels_[task.panels.end - 1];
    grad_.foresee(block.first, block.pixels, {first.first, last.first + last.channels}, ahead);
    padded_.foresee(region_of(task, block), ahead);
  }

  void write(const Task& task, const S* sums) const {
    const int64_t depth = a_.in_channels / a_.groups * taps_, channels = size_of(task.channels);
    const PixelMatrix<S> dweight{a_.dtype, a_.dweight, 1, depth};
    const Buffer<S> ordered(panel_size_);
    for (int64_t p = task.panels.begin; p < task.panels.end; ++p, sums += panel_size_) {
      const auto panel = panels_[p];
      for (int64_t tap = 0; tap < taps_; ++tap) {
        copy_rows(sums + tap * channels * panel.width, panel.width, channels, panel.width,
                  ordered + tap * panel.width, taps_ * panel.width);
      }
      dweight.write(panel.first * depth + task.channels.begin * taps_, channels * taps_,
                    panel.channels, ordered, panel.width);
    }
  }

  const ConvArgs& a_;
  const Images<S> grad_;
  const int64_t taps_;
  const Panels<S> panels_;
  const Pieces runs_, channels_;  // Of one group's panels and input channels.
  const Blocks blocks_;
  const PaddedBlocks<S> padded_;
  const int64_t panel_size_, tiles_;
  const Shares shares_;
};

}  // namespace

void interleaved_weight_grad(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) { WeightGradient<decltype(sum)>(a).run(); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

// dweight = the patches of x times the gradient, summed over pixels. Lanes are filters, so the
// gradient is transposed; in a pointwise layer with fewer inputs than filters, the two change
// roles.
#include "cpu/shares.h"
#include "cpu/strips.h"
#include "cpu/unfold.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

template <class S>
class WeightGradient {
 public:
  WeightGradient(const ConvArgs& a, bool swapped)
      : left_(swapped ? PatchMatrix<S>::of_output(a, a.grad) : PatchMatrix<S>::of_input(a, a.x)),
        right_(swapped ? Images<S>::input(a, a.x) : Images<S>::output(a, a.grad)),
        height_(left_.images.channels / a.groups * left_.taps),
        width_(right_.channels / a.groups),
        dweight_{a.dtype, a.dweight, swapped ? width_ : 1, swapped ? 1 : height_},
        blocks_(a.batch, a.h.out, a.w.out, kMostDepth),
        rows_(cut_rows()),
        columns_(width_, 768 / sizeof(S), 2 * kLanes<S>),
        pitch_(round_up(columns_.longest, kLanes<S>)),
        tiles_(a.groups * rows_.count * columns_.count),
        shares_(blocks_.count(), tiles_) {}

  void run() const {
    const int64_t size = rows_.longest * pitch_;
    const auto add_share = [&](Tasks& tasks, const ShareSums<S>& places) {
      Factors<S> factors(blocks_.most_pixels(), columns_.longest);
      while (tasks.advance()) {
        const Task task = task_at(tasks.current());
        S* sums = places.start(tasks.current());
        for (int64_t i = task.blocks.begin; i < task.blocks.end; ++i) {
          factors.ahead.clear();
          if (i + 1 < task.blocks.end) {
            foresee_start(task, i + 1, factors.ahead);
          } else if (tasks.has_next()) {
            const Task next = task_at(tasks.next());
            foresee_start(next, next.blocks.begin, factors.ahead);
          }
          add_block(task, blocks_[i], factors, sums);
        }
        if (places.are_totals()) write(task, sums);
      }
    };
    const int64_t pixels = ceil_div(blocks_.count(), shares_.count) * blocks_.most_pixels();
    sum_shares<S>(tiles_, shares_.count, size, (pixels + 16) * size / 16, add_share,
                  [&](int64_t tile, const S* sums) { write(task_at(tile), sums); });
  }

 private:
  struct Task {
    int64_t group;
    Span rows, columns, blocks;
  };

  // With few pixels, tasks come cheaper from cutting the rows than from shares.
  Pieces cut_rows() const {
    int64_t cuts = ceil_div(height_, 12 * kChunkRows);
    while (blocks_.count() < 16 && cuts < 4 && height_ / (2 * cuts) >= 3 * kChunkRows / 2)
      cuts *= 2;
    return {height_, round_up(ceil_div(height_, cuts), kStripRows), kStripRows};
  }

  Task task_at(int64_t i) const {
    const int64_t tile = i % tiles_;
    return {tile / columns_.count / rows_.count, rows_[tile / columns_.count % rows_.count],
            columns_[tile % columns_.count], shares_[i / tiles_]};
  }

  Span chunk_from(const Task& task, int64_t row) const {
    return shifted({row, min(row + kChunkRows, task.rows.end)}, task.group * height_);
  }

  void foresee_start(const Task& task, int64_t i, Lookahead& ahead) const {
    const Block block = blocks_[i];
    left_.foresee(block, chunk_from(task, task.rows.begin), ahead);
    right_.foresee(block.first, block.pixels, shifted(task.columns, task.group * width_), ahead);
  }

  void add_block(const Task& task, const Block& block, Factors<S>& factors, S* sums) const {
    const int64_t columns = size_of(task.columns);
    factors.clear_ragged_lanes(block.pixels, columns);
    right_.read_pixels(block.first, block.pixels, task.group * width_ + task.columns.begin, columns,
                       factors.right, factors.right_pitch);
    for (int64_t first = task.rows.begin; first < task.rows.end; first += kChunkRows) {
      const int64_t end = min(first + kChunkRows, task.rows.end);
      left_.unfold(block, chunk_from(task, first), factors.left, kLeftPitch);
      if (end < task.rows.end) left_.foresee(block, chunk_from(task, end), factors.ahead);
      for (int64_t row = first; row < end;) {
        row += multiply_some_rows<S>(
            {factors.left + (row - first) * kLeftPitch, factors.right, factors.right_pitch,
             block.pixels, columns, sums + (row - task.rows.begin) * pitch_, pitch_, nullptr, true},
            end - row, factors.ahead);
      }
    }
  }

  void write(const Task& task, const S* sums) const {
    dweight_.write(task.group * height_ * width_ + task.rows.begin * dweight_.pixel_stride +
                       task.columns.begin * dweight_.channel_stride,
                   size_of(task.rows), size_of(task.columns), sums, pitch_);
  }

  const PatchMatrix<S> left_;
  const Images<S> right_;
  const int64_t height_, width_;  // Of one group's product.
  const PixelMatrix<S> dweight_;
  const Blocks blocks_;
  const Pieces rows_, columns_;
  const int64_t pitch_, tiles_;
  const Shares shares_;
};

}  // namespace

void planar_weight_grad(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) {
    using S = decltype(sum);
    // The left factor is transposed with channels last, and the right with channels first.
    const bool swapped = is_pointwise(a) && (a.in_channels < a.out_channels) != a.channels_last;
    WeightGradient<S>(a, swapped).run();
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

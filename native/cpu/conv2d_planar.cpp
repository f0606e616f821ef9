// y = weights * the patches of x. For dx, the transposed weights times the gradient give the
// patches' gradient, which is folded back: so no product is formed that the convolution lacks.
// Lanes are neighbouring pixels.
#include "cpu/strips.h"
#include "cpu/tasks.h"
#include "cpu/unfold.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

constexpr int64_t kBlockPixels = 416, kRightBytes = 256 << 10, kMostKeptRows = 6 * kChunkRows;

// Some of a group's rows of the product, on one block of pixels.
struct Job {
  Block block;
  int64_t group;
  Span rows;
};

// For each group, a matrix of weights (rows x depth) times `depth` terms of a patch matrix.
template <class S>
class Product {
 public:
  Product(const ConvArgs& a, const PatchMatrix<S>& source, bool transposed)
      : blocks(a.batch, a.h.out, a.w.out, kBlockPixels),
        source_(source),
        filters_(a.out_channels / a.groups),
        terms_(a.in_channels / a.groups * a.h.kernel * a.w.kernel),
        rows_(transposed ? terms_ : filters_),
        depth_(transposed ? filters_ : terms_),
        slices_(depth_, min(kMostDepth, kRightBytes / sizeof(S) / blocks.most_pixels())),
        weights_{a.dtype, const_cast<void*>(a.weight), transposed ? 1 : terms_,
                 transposed ? terms_ : 1},
        biases_(a.bias && !transposed ? a.out_channels : 0),
        has_biases_(a.bias && !transposed) {
    if (!has_biases_) return;
    PixelMatrix<S>::vector(a.dtype, a.bias).read(0, 1, a.out_channels, biases_, 0);
  }

  // Cuts a group's rows, in whole units, as far as the threads need. Each cut unfolds once more.
  Pieces cut_rows(int64_t unit, int64_t tasks) const {
    const int64_t cuts = cuts_for_threads(tasks, rows_, 2 * kChunkRows, kStripRows);
    return Pieces(rows_, round_up(ceil_div(rows_, cuts), unit), unit);
  }

  int64_t cost(int64_t rows) const { return blocks.most_pixels() * (rows + 8) * (depth_ + 8) / 16; }

  // One thread's share of the work.
  class Worker {
   public:
    Worker(const Product& product, int64_t most_rows)
        : p_(product),
          factors_(p_.slices_.longest, p_.blocks.most_pixels()),
          tile_((p_.slices_.count > 1 ? min(most_rows, kMostKeptRows) : kStripRows) *
                factors_.right_pitch) {}

    // Sums straight into `to`, which is the job's first row. The block must be whole vectors.
    void write(const Job& job, const Job* next, S* to, int64_t pitch) {
      multiply(job, next, to, pitch, true, [](Span, Lookahead&) {}, [](Span, S*, int64_t) {});
    }

    // Calls use(rows, sums, pitch) on each finished strip, and foresee(rows, lookahead) before.
    template <class Foresee, class Use>
    void hand_over(const Job& job, const Job* next, Foresee foresee, Use use) {
      const bool keeps = p_.slices_.count > 1;
      const Pieces pieces(size_of(job.rows), keeps ? kMostKeptRows : size_of(job.rows), kStripRows);
      const auto piece = [&](int64_t i) {
        return Job{job.block, job.group, shifted(pieces[i], job.rows.begin)};
      };
      for (int64_t i = 0; i < pieces.count; ++i) {
        const Job following = piece(min(i + 1, pieces.count - 1));
        multiply(piece(i), i + 1 < pieces.count ? &following : next, tile_, factors_.right_pitch,
                 keeps, foresee, use);
      }
    }

   private:
    // Unless it `keeps` every row, each strip's sums go to the same place.
    template <class Foresee, class Use>
    void multiply(const Job& job, const Job* next, S* sums, int64_t pitch, bool keeps,
                  Foresee foresee, Use use) {
      Lookahead& ahead = factors_.ahead;
      for (int64_t slice = 0; slice < p_.slices_.count; ++slice) {
        const Span terms = p_.slices_[slice];
        const bool is_last = slice + 1 == p_.slices_.count;
        factors_.clear_ragged_lanes(size_of(terms), job.block.pixels);
        p_.source_.unfold(job.block, shifted(terms, job.group * p_.depth_), factors_.right,
                          factors_.right_pitch);
        ahead.clear();
        if (const Job* later = is_last ? next : &job) {
          const Span later_terms = p_.slices_[is_last ? 0 : slice + 1];
          foresee_weights(*later, later->rows.begin, later_terms);
          p_.source_.foresee(later->block, shifted(later_terms, later->group * p_.depth_), ahead);
        }
        for (int64_t first = job.rows.begin; first < job.rows.end; first += kChunkRows) {
          const int64_t end = min(first + kChunkRows, job.rows.end);
          p_.weights_.read(p_.weight_at(job.group, first, terms.begin), end - first, size_of(terms),
                           factors_.left, kLeftPitch);
          foresee_weights(job, end, terms);
          if (is_last) foresee(Span{first, end}, ahead);
          for (int64_t row = first, done; row < end; row += done) {
            S* to = sums + (keeps ? (row - job.rows.begin) * pitch : 0);
            const S* biases =
                p_.has_biases_ && is_last ? p_.biases_ + job.group * p_.rows_ + row : nullptr;
            done = multiply_some_rows<S>(
                {factors_.left + (row - first) * kLeftPitch, factors_.right, factors_.right_pitch,
                 size_of(terms), job.block.pixels, to, pitch, biases, slice > 0},
                end - row, ahead);
            if (is_last) use(Span{row, row + done}, to, pitch);
          }
        }
      }
    }

    void foresee_weights(const Job& job, int64_t row, Span terms) {
      constexpr int64_t kStaysCached = 16 << 10;
      if (row >= job.rows.end || p_.rows_ * p_.depth_ <= kStaysCached) return;
      p_.weights_.foresee(p_.weight_at(job.group, row, terms.begin),
                          min(kChunkRows, job.rows.end - row), size_of(terms), factors_.ahead);
    }

    const Product& p_;
    Factors<S> factors_;
    const Buffer<S> tile_;
  };

  const Blocks blocks;

 private:
  int64_t weight_at(int64_t group, int64_t row, int64_t term) const {
    return group * rows_ * depth_ + row * weights_.pixel_stride + term * weights_.channel_stride;
  }

  const PatchMatrix<S>& source_;
  const int64_t filters_, terms_, rows_, depth_;
  const Pieces slices_;  // Of the depth. They fix the order of each sum, by shape alone.
  const PixelMatrix<S> weights_;
  const Buffer<S> biases_;
  const bool has_biases_;
};

// Each row of the product is a channel of `target`.
template <class S>
void write_product(const ConvArgs& a, const Product<S>& product, const Images<S>& target) {
  const int64_t blocks = product.blocks.count(), per_group = target.channels / a.groups;
  const Pieces rows = product.cut_rows(1, blocks * a.groups);
  const auto job_at = [&](int64_t i) {
    return Job{product.blocks[i / rows.count / a.groups], i / rows.count % a.groups,
               rows[i % rows.count]};
  };
  share_tasks(blocks * a.groups * rows.count, product.cost(rows.longest), [&](Tasks& tasks) {
    typename Product<S>::Worker worker(product, rows.longest);
    while (tasks.advance()) {
      const Job job = job_at(tasks.current()), next = tasks.has_next() ? job_at(tasks.next()) : job;
      const Job* later = tasks.has_next() ? &next : nullptr;
      const Block& block = job.block;
      const int64_t base = job.group * per_group;
      if (target.holds_sums() && !a.channels_last && size_of(block.images) == 1 &&
          block.pixels % kLanes<S> == 0) {
        S* to = target.sums() + target.offset_of(block.first, base + job.rows.begin);
        worker.write(job, later, to, target.channel_stride);
        continue;
      }
      worker.hand_over(
          job, later,
          [&](Span chunk, Lookahead& ahead) {
            target.foresee(block.first, block.pixels, shifted(chunk, base), ahead);
          },
          [&](Span strip, const S* sums, int64_t pitch) {
            target.write_planes(block.first, block.pixels, shifted(strip, base), sums, pitch);
          });
    }
  });
}

// Each row of the product is a term of dx's patch matrix. A task owns whole planes.
template <class S>
void fold_product(const ConvArgs& a, const Product<S>& product) {
  const auto patches = PatchMatrix<S>::of_input(a, a.dx);
  const Images<S>& dx = patches.images;
  const int64_t sets = product.blocks.images.count, in_a_set = product.blocks.in_an_image();
  const int64_t area = a.h.in * a.w.in, terms = a.in_channels / a.groups * patches.taps;
  const Pieces rows = product.cut_rows(patches.taps, sets * a.groups);
  const bool direct = dx.holds_sums() && !a.channels_last;
  const int64_t staged_size = rows.longest / patches.taps * area;
  const auto job_at = [&](int64_t i, int64_t block) {
    return Job{product.blocks[i / rows.count / a.groups * in_a_set + block],
               i / rows.count % a.groups, rows[i % rows.count]};
  };
  const auto work = [&](Tasks& tasks) {
    typename Product<S>::Worker worker(product, rows.longest);
    const Buffer<S> staged(direct ? 0 : product.blocks.images.longest * staged_size);
    while (tasks.advance()) {
      const Job head = job_at(tasks.current(), 0);
      const Span images = head.block.images, owned = shifted(head.rows, head.group * terms);
      const Span channels{owned.begin / patches.taps, owned.end / patches.taps};
      S* planes = direct ? dx.sums() + dx.offset_of(images.begin * area, channels.begin) : staged;
      for (int64_t i = 0; i < in_a_set; ++i) {
        const bool goes_on = i + 1 < in_a_set;
        const Job job = job_at(tasks.current(), i);
        const Job next = goes_on            ? job_at(tasks.current(), i + 1)
                         : tasks.has_next() ? job_at(tasks.next(), 0)
                                            : job;
        worker.hand_over(
            job, goes_on || tasks.has_next() ? &next : nullptr,
            [&](Span chunk, Lookahead& ahead) {
              if (direct) patches.foresee(job.block, shifted(chunk, job.group * terms), ahead);
            },
            [&](Span strip, S* sums, int64_t pitch) {
              patches.fold(job.block, shifted(strip, job.group * terms), sums, pitch, planes,
                           channels.begin, direct ? a.in_channels * area : staged_size);
            });
      }
      for (int64_t i = 0; !direct && i < size_of(images); ++i) {
        dx.write_planes((images.begin + i) * area, area, channels, staged + i * staged_size, area);
      }
    }
  };
  share_tasks(sets * a.groups * rows.count, in_a_set * product.cost(rows.longest), work);
}

}  // namespace

void planar_conv2d(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) {
    using S = decltype(sum);
    const auto x = PatchMatrix<S>::of_input(a, a.x);
    write_product(a, Product<S>(a, x, false), Images<S>::output(a, a.y));
  });
}

void planar_input_grad(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) {
    using S = decltype(sum);
    const auto grad = PatchMatrix<S>::of_output(a, a.grad);
    const Product<S> product(a, grad, true);
    if (is_pointwise(a)) return write_product(a, product, Images<S>::input(a, a.dx));
    fold_product(a, product);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

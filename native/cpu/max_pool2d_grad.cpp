// Sends each gradient to the input whose tap `index` names. An index that names none sends nothing.
#include "cpu/max_pool2d.h"
#include "cpu/table.h"
#include "cpu/transpose.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

// Windows of 2x2 or 3x3 that are two apart. Cut the padded plane into 2x2 cells: a cell is the
// corner of one window, and a 3x3 one reaches into the cells to its right and below. Lanes are
// neighbouring cells, which gather from those windows.
template <int kKernel, class T>
class HalvingUnpool {
 public:
  using S = Sum<T>;

  explicit HalvingUnpool(const PoolArgs& a)
      : a_(a),
        width_(round_up(max(ceil_div(a.w.before + a.w.in, 2), a.w.out), kLanes<S>)),
        pitch_(kLanes<S> + width_),
        bands_(ceil_div(a.h.before + a.h.in, 2), max(4, 768 / width_)) {}

  void run() const {
    const auto unpool_bands = [this](int64_t begin, int64_t end) {
      const int64_t size = (bands_.longest + 1) * pitch_;
      const Buffer<S> grads(size), cells(4 * bands_.longest * width_);
      const Buffer<Int<T>> taps(size);
      fill(grads.data(), size, S(0));
      std::memset(taps, 0xff, size * sizeof(Int<T>));
      for (int64_t task = begin; task < end; ++task) {
        const int64_t plane = task / bands_.count;
        const Span band = bands_[task % bands_.count];
        const Span rows =
            overlap({2 * band.begin - a_.h.before, 2 * band.end - a_.h.before}, {0, a_.h.in});
        T* dx = static_cast<T*>(a_.x) + (plane * a_.h.in + rows.begin) * a_.w.in;
        stage(plane, band, grads, taps);
        gather(size_of(band), grads, taps, cells, dx);
        const int64_t top = rows.begin + a_.h.before - 2 * band.begin;
        for (int64_t i = 0; i < size_of(rows); ++i) {
          convert(cells + (top + i) * 2 * width_ + a_.w.before, a_.w.in, dx + i * a_.w.in);
        }
      }
    };
    parallel_ranges(a_.batch * a_.channels * bands_.count, 4 * bands_.longest * width_,
                    unpool_bands);
  }

 private:
  // The band's windows and the row above, each row after a margin of windows that name no tap.
  void stage(int64_t plane, Span band, S* grads, Int<T>* taps) const {
    const int64_t width = a_.w.out;
    for (int64_t oh = band.begin - 1, at = kLanes<S>; oh < band.end; ++oh, at += pitch_) {
      if (oh < 0 || oh >= a_.h.out) {
        std::memset(taps + at, 0xff, width * sizeof(Int<T>));
        continue;
      }
      const T* grad = static_cast<const T*>(a_.y) + (plane * a_.h.out + oh) * width;
      const auto* index =
          static_cast<const std::uint8_t*>(a_.index) + (plane * a_.h.out + oh) * width;
      for_each_overlapping_vector<T>(width, [=](int64_t i, auto n) OPSPEC_LAMBDA {
        store(grads + at + i, load(grad + i, n), n);
        store_raw(taps + at + i, widen_ints<T>(load_raw<Lanes<std::uint8_t, T>>(index + i, n)), n);
      });
    }
  }

  // Meanwhile it fetches `dx`, where the cells will go.
  void gather(int64_t rows, const S* grads, const Int<T>* taps, S* cells, const T* dx) const {
    const int64_t width = width_, pitch = pitch_, row_size = 2 * a_.w.in;
    for (int64_t row = 0; row < rows; ++row, cells += 4 * width) {
      for (int64_t i = 0; i < width; i += kLanes<S>) {
        prefetch_run<4 * kLanes<S>>(dx, row * row_size + 4 * i);
        const auto sent = [&](int down, int across) OPSPEC_LAMBDA {
          if (down >= kKernel || across >= kKernel) return Vec<S>{};
          const int64_t at = (row + 1 - down / 2) * pitch + kLanes<S> + i - across / 2;
          const auto tap = load_raw<Ints<T>>(taps + at, Full{});
          return tap == down * kKernel + across ? load(grads + at) : Vec<S>{};
        };
        store_pairs(cells + 2 * i, sent(2, 2) + sent(2, 0) + sent(0, 2) + sent(0, 0),
                    sent(2, 1) + sent(0, 1));
        store_pairs(cells + 2 * (width + i), sent(1, 2) + sent(1, 0), Vec<S>{} + sent(1, 1));
      }
    }
  }

  static OPSPEC_INLINE void store_pairs(S* to, Vec<S> even, Vec<S> odd) {
    store(to, shuffle<Interleave<kLanes<S>, 0>>(even, odd));
    store(to + kLanes<S>, shuffle<Interleave<kLanes<S>, 1>>(even, odd));
  }

  const PoolArgs& a_;
  const int64_t width_, pitch_;  // In cells.
  const Pieces bands_;           // Of rows of cells.
};

// Scatters into one plane at a time.
template <class T, class Index>
void unpool_planar(const PoolArgs& a) {
  using S = Sum<T>;
  const int64_t plane_size = a.h.in * a.w.in;
  const bool streams = worth_streaming<T>(a.batch * a.channels * plane_size) && plane_size >= 512 &&
                       plane_size <= 1 << 17;
  const bool direct = std::is_same_v<S, T> && !streams;
  const auto offset_of = [&a](int64_t tap) {
    return tap / a.w.kernel * a.h.dilation * a.w.in + tap % a.w.kernel * a.w.dilation;
  };
  const int64_t taps = a.h.kernel * a.w.kernel;
  int64_t offsets[256];
  for (int64_t tap = 0; tap < 256; ++tap) offsets[tap] = tap < taps ? offset_of(tap) : 0;

  parallel_ranges(a.batch * a.channels, plane_size, [&](int64_t begin, int64_t end) {
    const WindowAxis h = a.h, w = a.w;
    const Fence fence{streams};
    const Buffer<S> wide(direct ? 0 : plane_size);
    const T* grad = static_cast<const T*>(a.y) + begin * h.out * w.out;
    const Index* index = static_cast<const Index*>(a.index) + begin * h.out * w.out;
    for (int64_t plane = begin; plane < end; ++plane) {
      T* dx = static_cast<T*>(a.x) + plane * plane_size;
      S* sums = direct ? reinterpret_cast<S*>(dx) : wide.data();
      int64_t cleared = 0;  // Cleared just ahead of the scatter, so that the two overlap.
      for (int64_t oh = 0; oh < h.out; ++oh, grad += w.out, index += w.out) {
        const int64_t top = oh * h.stride - h.before;
        const int64_t bottom = oh + 1 < h.out ? top + h.kernel * h.dilation + h.stride : h.in;
        const int64_t needed = max(cleared, min(bottom, h.in) * w.in);
        fill(sums + cleared, needed - cleared, S(0));
        cleared = needed;
        for (int64_t ow = 0, corner = top * w.in - w.before; ow < w.out; ++ow, corner += w.stride) {
          const int64_t tap = index[ow];
          const int64_t at = corner + (sizeof(Index) == 1 ? offsets[tap] : offset_of(tap % taps));
          if (std::uint64_t(at) < std::uint64_t(needed)) sums[at] += load_one(grad + ow);
        }
      }
      if (!direct) write_out(sums, plane_size, dx, streams);
    }
  });
}

// Each input pixel gathers from the windows that cover it.
template <class T, class Index>
void unpool_interleaved(const PoolArgs& a) {
  const auto row_readers = readers_of(a.h), column_readers = readers_of(a.w);
  parallel_for(a.batch * a.h.in, a.w.in * a.channels, [&](int64_t line) {
    const WindowAxis w = a.w;
    const int64_t channels = a.channels, image = line / a.h.in * a.h.out * w.out * channels;
    const T* grad = static_cast<const T*>(a.y) + image;
    const Index* index = static_cast<const Index*>(a.index) + image;
    T* dx = static_cast<T*>(a.x) + line * w.in * channels;
    const auto rows = row_readers[line % a.h.in];
    for (int64_t iw = 0; iw < w.in; ++iw, dx += channels) {
      const auto columns = column_readers[iw];
      for_each_few_vectors<T>(channels, [&](int64_t c, auto few, auto n) OPSPEC_LAMBDA {
        constexpr int kCount = decltype(few)::value;
        Vec<T> sums[kCount] = {};
        for (const Link row : rows) {
          for (const Link column : columns) {
            const int64_t first = (row.other * w.out + column.other) * channels + c;
            const Int<T> tap = row.tap * w.kernel + column.tap;
#pragma GCC unroll 4
            for (int v = 0; v < kCount; ++v) {
              const int64_t at = first + v * kLanes<T>;
              const Ints<T> winner = widen_ints<T>(load_raw<Lanes<Index, T>>(index + at, n));
              sums[v] += winner == tap ? load(grad + at, n) : Vec<T>{};
            }
          }
        }
        prefetch_run<kCount * kLanes<T>>(dx, c + kFetchAhead<T>);
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) store(dx + c + v * kLanes<T>, sums[v], n);
      });
    }
  });
}

}  // namespace

void max_pool2d_grad(const PoolArgs& a, Context&) {
  with_pool_types(a, [&](auto element, auto index) {
    using T = decltype(element);
    using Index = decltype(index);
    if (a.channels_last) return unpool_interleaved<T, Index>(a);
    if (sizeof(Index) == 1 && a.w.out >= kLanes<T> / 2) {
      if (halves(a.h, 2) && halves(a.w, 2)) return HalvingUnpool<2, T>(a).run();
      if (halves(a.h, 3) && halves(a.w, 3)) return HalvingUnpool<3, T>(a).run();
    }
    unpool_planar<T, Index>(a);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

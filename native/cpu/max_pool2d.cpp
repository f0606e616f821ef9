#include "cpu/max_pool2d.h"

#include "cpu/table.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

template <class T>
constexpr Sum<T> kLowest = -__builtin_inff();

// The best value so far in each lane's window, and its tap.
template <class T>
struct Maximum {
  Vec<T> value;
  Ints<T> tap;

  template <bool kMayBeNan = true>
  OPSPEC_INLINE void offer(Vec<T> candidate, Ints<T> candidate_tap) {
    const auto wins = kMayBeNan ? beats(candidate, value) : candidate > value;
    tap = wins ? candidate_tap : tap;
    value = wins ? candidate : value;
  }

  template <class Index, class Count>
  OPSPEC_INLINE void save(T* y, Index* index, Count count) const {
    store(y, value, count);
    store_raw(index, narrow_ints<Index, T>(tap), count);
  }
};

// The even lanes of two vectors, taken 16 bytes at a time from each by turns: the cheapest way.
template <class S>
struct EvenLanes {
  static constexpr int kGroup = 16 / sizeof(S), kHalf = kGroup / 2;
  static constexpr int lane(int i) {
    return i / kGroup * kGroup + i % kHalf * 2 + i % kGroup / kHalf * kLanes<S>;
  }

  // Puts such lanes in their order.
  struct Sorted {
    static constexpr int lane(int i) {
      return i % (kLanes<S> / 2) / kHalf * kGroup + i / (kLanes<S> / 2) * kHalf + i % kHalf;
    }
  };
};

// kStride is the stride, or 0 for any. May read up to a whole vector's worth of strides.
template <int kStride, class S>
OPSPEC_INLINE Vec<S> load_strided(const S* from, int64_t stride, int64_t count) {
  if constexpr (kStride == 1) return load(from);
  if constexpr (kStride == 2) return shuffle<EvenLanes<S>>(load(from), load(from + kLanes<S>));
  S lanes[kLanes<S>] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

template <int kStride, class S, class V>
OPSPEC_INLINE V in_order(V strided) {
  return kStride == 2 ? shuffle<typename EvenLanes<S>::Sorted>(strided, strided) : strided;
}

// The taps inside the input, for each output along an axis.
class InsideTaps {
 public:
  explicit InsideTaps(const WindowAxis& axis) : spans_(axis.out) {
    for (int64_t o = 0; o < axis.out; ++o) spans_[o] = taps_inside(axis, o);
  }
  Span operator[](int64_t o) const { return spans_[o]; }

 private:
  Buffer<Span> spans_;
};

// One row of outputs, from staged rows of the input.
template <class T, class Index>
struct PooledRow {
  const Sum<T>* inputs;  // The first row of taps that is inside, from its left margin on.
  int64_t row_step;
  Span rows;
  const Int<T>* first_columns;
  T* y;
  Index* index;
  const T* later;  // Input to fetch meanwhile.
};

// Lanes are neighbouring outputs. kColumns is the undilated kernel's width, or 0 for any.
template <int kStride, int kColumns, bool kMayBeNan, class T, class Index>
__attribute__((noinline)) void pool_row(const WindowAxis& axis, const PooledRow<T, Index>& given) {
  using S = Sum<T>;
  const WindowAxis w = axis;
  const PooledRow<T, Index> row = given;
  const int64_t stride = kStride ? kStride : w.stride;
  const int64_t columns = kColumns ? kColumns : w.kernel, dilation = kColumns ? 1 : w.dilation;
  const Ints<T> first_tap = Ints<T>{} + Int<T>(row.rows.begin * columns);
  for_each_overlapping_vector<T>(w.out, [&](int64_t ow, auto n) OPSPEC_LAMBDA {
    prefetch_run<kStride * kStride * kLanes<T>>(row.later, ow * kStride * kStride);
    Maximum<T> best{splat(kLowest<T>), {}};
    Ints<T> tap = first_tap;
    for (int64_t i = 0; i < size_of(row.rows); ++i) {
      const S* from = row.inputs + i * row.row_step + ow * stride;
#pragma GCC unroll 3
      for (int64_t j = 0; j < columns; ++j, tap += 1) {
        best.template offer<kMayBeNan>(
            load_strided<kStride>(from + j * dilation, stride, min(kLanes<S>, w.out)), tap);
      }
    }
    // A window of -inf has no winner, and takes its first tap inside the input.
    const Ints<T> least = first_tap + load_raw<Ints<T>>(row.first_columns + ow, n);
    tap = in_order<kStride, S>(best.tap);
    Maximum<T>{in_order<kStride, S>(best.value), tap > least ? tap : least}.save(row.y + ow,
                                                                                 row.index + ow, n);
  });
}

template <bool kMayBeNan, class T, class Index>
auto row_pooler_for(const WindowAxis& w) {
  if constexpr (sizeof(Index) == 1 && !kMayBeNan) {
    if (halves(w, 2)) return pool_row<2, 2, false, T, Index>;
    if (halves(w, 3)) return pool_row<2, 3, false, T, Index>;
    if (w.stride == 1) return pool_row<1, 0, false, T, Index>;
  }
  if constexpr (sizeof(Index) == 1) {
    if (w.stride == 1) return pool_row<1, 0, true, T, Index>;
    if (w.stride == 2) return pool_row<2, 0, true, T, Index>;
  }
  return pool_row<0, 0, true, T, Index>;
}

// Copies rows, and returns whether any of their values is NaN.
template <class T>
bool stage_rows(const T* x, int64_t rows, int64_t width, Sum<T>* to, int64_t pitch) {
  Ints<T> nans{};
  for (int64_t row = 0; row < rows; ++row, x += width, to += pitch) {
    for_each_overlapping_vector<T>(width, [&](int64_t i, auto n) OPSPEC_LAMBDA {
      const Vec<T> values = load(x + i, n);
      nans |= values != values;
      store(to + i, values, n);
    });
  }
  return any_lane(nans);
}

// A band of rows is first copied between margins of -inf, which never wins.
template <class T, class Index>
void pool_planar(const PoolArgs& a) {
  using S = Sum<T>;
  const WindowAxis h = a.h, w = a.w;
  const int64_t reach = (w.out - 1) * w.stride + extent_of(w);
  const int64_t pitch = round_up(max(reach, w.before + w.in), kLanes<S>) + 2 * kLanes<S>;
  const Pieces bands(h.out, max(ceil_div(extent_of(h), h.stride), 4096 / (pitch * h.stride)));
  const int64_t staged_rows = min(h.in, (bands.longest - 1) * h.stride + extent_of(h));
  const InsideTaps row_taps(h);
  const Buffer<Int<T>> first_columns(w.out);
  for (int64_t ow = 0; ow < w.out; ++ow) first_columns[ow] = taps_inside(w, ow).begin;
  const auto pool_numbers = row_pooler_for<false, T, Index>(w);
  const auto pool_anything = row_pooler_for<true, T, Index>(w);

  const auto pool_bands = [&](int64_t begin, int64_t end) {
    const Buffer<S> staged(staged_rows * pitch);
    fill(staged.data(), staged_rows * pitch, kLowest<T>);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t plane = task / bands.count;
      const Span band = bands[task % bands.count], inputs = inputs_reached(h, band);
      const T* x = static_cast<const T*>(a.x) + plane * h.in * w.in;
      const bool has_nan =
          stage_rows(x + inputs.begin * w.in, size_of(inputs), w.in, staged + w.before, pitch);
      for (int64_t oh = band.begin; oh < band.end; ++oh) {
        const Span rows = row_taps[oh];
        const int64_t top = oh * h.stride - h.before + rows.begin * h.dilation - inputs.begin;
        const int64_t at = (plane * h.out + oh) * w.out;
        (has_nan ? pool_anything : pool_numbers)(
            w, {staged + top * pitch, h.dilation * pitch, rows, first_columns,
                static_cast<T*>(a.y) + at, static_cast<Index*>(a.index) + at,
                x + (inputs.end + (oh - band.begin) * h.stride) * w.in});
      }
    }
  };
  parallel_ranges(a.batch * a.channels * bands.count, staged_rows * w.in, pool_bands);
}

// Lanes are neighbouring channels.
template <class T, class Index>
void pool_interleaved(const PoolArgs& a) {
  const InsideTaps column_taps(a.w);
  parallel_for(a.batch * a.h.out, a.w.out * a.channels * 4, [&](int64_t line) {
    const WindowAxis h = a.h, w = a.w;
    const int64_t channels = a.channels, oh = line % h.out;
    const T* image = static_cast<const T*>(a.x) + line / h.out * h.in * w.in * channels;
    T* y = static_cast<T*>(a.y) + line * w.out * channels;
    Index* index = static_cast<Index*>(a.index) + line * w.out * channels;
    const Span rows = taps_inside(h, oh);
    for (int64_t ow = 0; ow < w.out; ++ow, y += channels, index += channels) {
      const Span columns = column_taps[ow];
      const int64_t corner = (oh * h.stride - h.before) * w.in + ow * w.stride - w.before;
      for_each_few_vectors<T>(channels, [&](int64_t c, auto few, auto n) OPSPEC_LAMBDA {
        constexpr int kCount = decltype(few)::value;
        Maximum<T> best[kCount];
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          best[v] = {splat(kLowest<T>), Ints<T>{} + Int<T>(rows.begin * w.kernel + columns.begin)};
        }
        for (int64_t i = rows.begin; i < rows.end; ++i) {
          for (int64_t j = columns.begin; j < columns.end; ++j) {
            const T* x = image + (corner + i * h.dilation * w.in + j * w.dilation) * channels + c;
            const Ints<T> tap = Ints<T>{} + Int<T>(i * w.kernel + j);
            prefetch_run<kCount * kLanes<T>>(x, kFetchAhead<T>);
#pragma GCC unroll 4
            for (int v = 0; v < kCount; ++v) best[v].offer(load(x + v * kLanes<T>, n), tap);
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          best[v].save(y + c + v * kLanes<T>, index + c + v * kLanes<T>, n);
        }
      });
    }
  });
}

}  // namespace

void max_pool2d(const PoolArgs& a, Context&) {
  with_pool_types(a, [&](auto element, auto index) {
    using T = decltype(element);
    using Index = decltype(index);
    a.channels_last ? pool_interleaved<T, Index>(a) : pool_planar<T, Index>(a);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

#include "cpu/norm.h"

#include "cpu/table.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

// Each channel's mean and sum of squared deviations. A tile is summed about zero. If its mean is
// larger than its deviation, which would cancel digits, it is summed again about that mean while it
// is in cache. Tiles are merged in float64.
template <class T, class Tiles>
class Moments {
 public:
  using S = Sum<T>;

  Moments(const NormArgs& a, const Tiles& tiles)
      : x_(static_cast<const T*>(a.x)), total_(a.outer * a.inner), tiles_(tiles), parts_(tiles) {}

  void gather(int64_t group, int64_t chunk) const {
    const Tile tile = tiles_.tile(group, chunk);
    Partials::Pair* part = parts_.of(group, chunk);
    S pivot[Tiles::kMaxWidth];
    for (int64_t c = 0; c < tile.channels; ++c) pivot[c] = 0;
    if (sum_about(pivot, tile, part)) return;
    for (int64_t c = 0; c < tile.channels; ++c) pivot[c] = part[c].first;
    sum_about(pivot, tile, part);
  }

  // Calls use(channel, mean, sum of squared deviations) for the group's channels.
  template <class Use>
  void merge(int64_t group, Use use) const {
    const Tile head = tiles_.tile(group, 0);
    const Partials::Pair* origin = parts_.of(group, 0);
    double mean[Tiles::kMaxWidth] = {}, spread[Tiles::kMaxWidth] = {};
    const auto for_each_part = [&](auto visit) {
      for (int64_t chunk = 0; chunk < tiles_.chunks(); ++chunk) {
        const double count = tiles_.tile(group, chunk).count();
        const Partials::Pair* part = parts_.of(group, chunk);
        for (int64_t c = 0; c < head.channels; ++c) visit(c, count, part[c]);
      }
    };
    for_each_part([&](int64_t c, double count, Partials::Pair part) {
      mean[c] += count * (part.first - origin[c].first);
    });
    for (int64_t c = 0; c < head.channels; ++c) mean[c] = origin[c].first + mean[c] / total_;
    for_each_part([&](int64_t c, double count, Partials::Pair part) {
      spread[c] += part.second + count * (part.first - mean[c]) * (part.first - mean[c]);
    });
    for (int64_t c = 0; c < head.channels; ++c) use(head.channel + c, mean[c], spread[c]);
  }

 private:
  // Returns whether each pivot was within a deviation of its mean.
  bool sum_about(const S* pivot, const Tile& tile, Partials::Pair* part) const {
    S sum[Tiles::kMaxWidth], squares[Tiles::kMaxWidth];
    tiles_.reduce(tile, sum, squares, [&](auto fetch) OPSPEC_LAMBDA {
      return [x = x_, next = tiles_.next_tile(), centre = fetch(pivot)](int64_t i, auto n)
                 OPSPEC_LAMBDA {
                   prefetch(x, i + next);
                   const Vec<S> deviation = load(x + i, n) - centre;
                   return Terms<S>{deviation, deviation * deviation};
                 };
    });
    const double share = 1.0 / tile.count();
    bool near = true;
    for (int64_t c = 0; c < tile.channels; ++c) {
      const double drift = sum[c] * share, cancelled = sum[c] * drift;
      const double spread = squares[c] - cancelled;
      part[c] = {pivot[c] + drift, spread < 0 ? 0 : spread};
      near &= cancelled <= spread && __builtin_isfinite(spread);
    }
    return near;
  }

  const T* x_;
  double total_;
  const Tiles& tiles_;
  Partials parts_;
};

template <class T, class Tiles>
void normalise(const NormArgs& a, const Tiles& tiles) {
  using S = Sum<T>;
  const T* x = static_cast<const T*>(a.x);
  T* y = static_cast<T*>(a.out);
  S *means = static_cast<S*>(a.stats), *variances = means + a.channels;
  const Buffer<S> scales(a.channels), shifts(a.channels);
  const Moments<T, Tiles> moments(a, tiles);
  const double count = a.outer * a.inner;
  const bool streams = x != y && worth_streaming<T>(a.outer * a.channels * a.inner);

  const auto adopt = [&](int64_t c, double mean, double variance) {
    means[c] = mean;
    variances[c] = variance;
    scales[c] = gain(a, c) / __builtin_sqrt(variance + a.eps);
    shifts[c] = read(a.bias, c);
  };
  const auto learn = [&](int64_t c, double mean, double spread) {
    adopt(c, mean, spread / count);
    const double stored = spread / (count - a.unbiased);
    write(a.new_mean, c, running_average(read(a.running_mean, c), mean, a.momentum));
    write(a.new_var, c, running_average(read(a.running_var, c), stored, a.momentum));
  };
  const auto finish = [&](int64_t group) {
    if (a.training) return moments.merge(group, learn);
    for (int64_t c = group * tiles.width(); c < min((group + 1) * tiles.width(), a.channels); ++c) {
      adopt(c, read(a.running_mean, c), read(a.running_var, c));
    }
  };
  const auto apply = [&](int64_t group, int64_t chunk) {
    const Tile tile = tiles.tile(group, chunk);
    const S *mean_of = means + tile.channel, *scale_of = scales + tile.channel;
    const S* shift_of = shifts + tile.channel;
    const int64_t ahead = tiles.lookahead(), next = tiles.next_group();
    with_activation<S>(a, [&](auto activation) {
      tiles.map(tile, y, streams, [=](auto fetch) OPSPEC_LAMBDA {
        const Vec<S> mean = fetch(mean_of), scale = fetch(scale_of), shift = fetch(shift_of);
        return [=](int64_t i, auto n) OPSPEC_LAMBDA {
          if (Tiles::kGroupsStayCached) prefetch(x, i + next);
          if (ahead) prefetch(y, i + ahead);
          store(y + i, activation.value((load(x + i, n) - mean) * scale + shift), n);
        };
      });
    });
  };
  const auto gather = [&](int64_t group, int64_t chunk) { moments.gather(group, chunk); };
  sweep(tiles, a.training, gather, finish, true, streams, apply);
}

template <class T, class Tiles>
void measure(const NormArgs& a, const Tiles& tiles) {
  using S = Sum<T>;
  S* out = static_cast<S*>(a.moments);
  const int64_t count = a.outer * a.inner;
  if (count == 0) return fill(out, 3 * a.channels, S(0));
  const Moments<T, Tiles> moments(a, tiles);
  const auto gather = [&](int64_t group, int64_t chunk) { moments.gather(group, chunk); };
  const auto finish = [&](int64_t group) {
    moments.merge(group, [&](int64_t c, double mean, double spread) {
      out[c] = count;
      out[a.channels + c] = mean;
      out[2 * a.channels + c] = spread;
    });
  };
  sweep(tiles, true, gather, finish, false, false, [](int64_t, int64_t) {});
}

}  // namespace

void norm(const NormArgs& a, Context&) {
  with_tiles(a, [&](auto element, const auto& tiles) { normalise<decltype(element)>(a, tiles); });
}

void norm_moments(const NormArgs& a, Context&) {
  with_tiles(a, [&](auto element, const auto& tiles) { measure<decltype(element)>(a, tiles); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

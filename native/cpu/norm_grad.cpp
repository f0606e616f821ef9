// With dz the gradient before the activation and v the normalised value,
// dx = (dz - mean(dz) - v * mean(dz * v)) * scale; in eval mode just dz * scale.
#include "cpu/norm.h"
#include "cpu/table.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

template <class T, class Tiles>
class NormBackward {
 public:
  using S = Sum<T>;
  using V = Vec<T>;

  NormBackward(const NormArgs& a, const Tiles& tiles)
      : a_(a), tiles_(tiles), parts_(tiles), constants_(kRows * a.channels) {
    const S *means = static_cast<const S*>(a.stats), *variances = means + a.channels;
    const bool keeps_x = a.kind == NormKind::kPlain;
    for (int64_t c = 0; c < a.channels; ++c) {
      const double inverse_deviation = 1 / __builtin_sqrt(variances[c] + a.eps);
      const double factor = gain(a, c);
      row(kCentre)[c] = keeps_x ? means[c] : read(a.bias, c);
      row(kUnit)[c] = keeps_x ? inverse_deviation : 1 / factor;
      row(kScale)[c] = factor * inverse_deviation;
    }
    if (a.means) convert(static_cast<const S*>(a.means), 2 * a.channels, row(kMeanDz));
  }

  void run() const {
    const bool sums = !a_.means && (a_.training || a_.sums || a_.dweight.data || a_.dbias.data);
    sweep(
        tiles_, sums, [this](int64_t group, int64_t chunk) { gather(group, chunk); },
        [this, sums](int64_t group) {
          if (sums) finish(group);
        },
        a_.out != nullptr, streams(),
        [this](int64_t group, int64_t chunk) { apply(group, chunk); });
  }

 private:
  // v = (the kept value, with its activation undone, - centre) * unit.
  enum Row { kCentre, kUnit, kScale, kMeanDz, kMeanDzV, kRows };

  bool streams() const { return worth_streaming<T>(a_.outer * a_.channels * a_.inner); }
  S* row(Row which) const { return constants_ + which * a_.channels; }

  // A `prepare` whose body gives dz and v, and fetches the values `ahead` of them.
  template <class Activation>
  OPSPEC_INLINE auto reader(const Tile& tile, Activation activation, int64_t ahead) const {
    const T *kept = static_cast<const T*>(a_.x), *grad = static_cast<const T*>(a_.grad);
    const S *centres = row(kCentre) + tile.channel, *units = row(kUnit) + tile.channel;
    return [=](auto fetch) OPSPEC_LAMBDA {
      const V centre = fetch(centres), unit = fetch(units);
      return [=](int64_t i, auto n) OPSPEC_LAMBDA {
        if (ahead) prefetch(kept, i + ahead), prefetch(grad, i + ahead);
        const V value = load(kept + i, n);
        return Terms<S>{activation.gradient(load(grad + i, n), value),
                        (activation.inverse(value) - centre) * unit};
      };
    };
  }

  void gather(int64_t group, int64_t chunk) const {
    const Tile tile = tiles_.tile(group, chunk);
    S dz[Tiles::kMaxWidth], dz_v[Tiles::kMaxWidth];
    with_activation<S>(a_, [&](auto activation) {
      const auto prepare = reader(tile, activation, tiles_.lookahead());
      tiles_.reduce(tile, dz, dz_v, [prepare](auto fetch) OPSPEC_LAMBDA {
        return [dz_and_v = prepare(fetch)](int64_t i, auto n) OPSPEC_LAMBDA {
          const Terms<S> terms = dz_and_v(i, n);
          return Terms<S>{terms.first, terms.first * terms.second};
        };
      });
    });
    Partials::Pair* part = parts_.of(group, chunk);
    for (int64_t c = 0; c < tile.channels; ++c) part[c] = {dz[c], dz_v[c]};
  }

  void finish(int64_t group) const {
    const int64_t first = group * tiles_.width(), width = min(tiles_.width(), a_.channels - first);
    Partials::Pair totals[Tiles::kMaxWidth] = {};
    for (int64_t chunk = 0; chunk < tiles_.chunks(); ++chunk) {
      const Partials::Pair* part = parts_.of(group, chunk);
      for (int64_t i = 0; i < width; ++i) {
        totals[i] = {totals[i].first + part[i].first, totals[i].second + part[i].second};
      }
    }
    const double count = max(a_.outer * a_.inner, 1);
    for (int64_t c = first; c < first + width; ++c) {
      const auto [dz, dz_v] = totals[c - first];
      row(kMeanDz)[c] = dz / count;
      row(kMeanDzV)[c] = dz_v / count;
      write(a_.dbias, c, dz);
      write(a_.dweight, c, dz_v * norm_gain_slope(a_.kind, read(a_.weight, c)));
      if (S* sums = static_cast<S*>(a_.sums)) {
        sums[c] = dz;
        sums[a_.channels + c] = dz_v;
      }
    }
  }

  void apply(int64_t group, int64_t chunk) const {
    const Tile tile = tiles_.tile(group, chunk);
    T* dx = static_cast<T*>(a_.out);
    const S *scales = row(kScale) + tile.channel, *dz_means = row(kMeanDz) + tile.channel;
    const S* dz_v_means = row(kMeanDzV) + tile.channel;
    const bool training = a_.training;
    const int64_t ahead = tiles_.lookahead();
    with_activation<S>(a_, [&](auto activation) {
      const auto prepare = reader(tile, activation, tiles_.next_group());
      tiles_.map(tile, dx, streams(), [=](auto fetch) OPSPEC_LAMBDA {
        const V scale = fetch(scales), mean_dz = fetch(dz_means), mean_dz_v = fetch(dz_v_means);
        return [=, dz_and_v = prepare(fetch)](int64_t i, auto n) OPSPEC_LAMBDA {
          const auto [dz, v] = dz_and_v(i, n);
          if (ahead) prefetch(dx, i + ahead);
          store(dx + i, (training ? dz - mean_dz - v * mean_dz_v : dz) * scale, n);
        };
      });
    });
  }

  const NormArgs& a_;
  const Tiles& tiles_;
  Partials parts_;
  Buffer<S> constants_;
};

}  // namespace

void norm_grad(const NormArgs& a, Context&) {
  with_tiles(a, [&](auto element, const auto& tiles) {
    NormBackward<decltype(element), std::decay_t<decltype(tiles)>>(a, tiles).run();
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

// Depthwise convolution. Lanes are neighbouring channels, so with channels first a task transposes
// a band of rows of a few planes. With channels last it works on the tensors themselves if it can.
#include "cpu/conv2d.h"
#include "cpu/images.h"
#include "cpu/stencils.h"
#include "cpu/tasks.h"
#include "cpu/window_links.h"

namespace opspec::cpu::OPSPEC_TARGET {
namespace {

// Filters and their gradients hold, for each vector of channels, every tap and then the bias.
template <class S>
struct Filters {
  Vec<S>* data;
  int64_t vectors, taps;

  Vec<S>* of(int64_t vector) const { return data + vector * (taps + 1); }
  S* scalars() const { return reinterpret_cast<S*>(data); }
  int64_t size() const { return vectors * (taps + 1) * kLanes<S>; }
};

// Enough for a band to bring in the next one's input and its own output.
constexpr int lines_to_fetch(int pixels) { return 2 * pixels * kVectorBytes / kLineBytes; }

// Each target pixel becomes the bias plus the weighted sum of its terms.
template <class S>
__attribute__((noinline)) void gather(const Box& box, const S* sources, Filters<S> filters,
                                      S* targets, Lookahead& ahead) {
  const int64_t source_step = box.along.source_step, target_step = box.along.target_step;
  const Term *first = box.first_term, *last = box.last_term;
  for_each_few_pixels(box, [&](int64_t source, int64_t target, auto few) OPSPEC_LAMBDA {
    constexpr int kPixels = decltype(few)::value;
    for (int64_t v = 0; v < filters.vectors; ++v, source += kLanes<S>, target += kLanes<S>) {
      const Vec<S>* weights = filters.of(v);
      Vec<S> sums[kPixels];
#pragma GCC unroll 8
      for (int i = 0; i < kPixels; ++i) sums[i] = weights[filters.taps];
      ahead.fetch(lines_to_fetch(kPixels));
      for (const Term* term = first; term < last; ++term) {
        const S* from = sources + (source + term->offset);
        const Vec<S> weight = weights[term->tap];
#pragma GCC unroll 8
        for (int i = 0; i < kPixels; ++i) sums[i] += load(from + i * source_step) * weight;
      }
#pragma GCC unroll 8
      for (int i = 0; i < kPixels; ++i) store(targets + target + i * target_step, sums[i]);
    }
  });
}

// Adds the box's share of the filters' gradient to `sums`.
template <class S>
__attribute__((noinline)) void correlate(const Box& box, const S* x, const S* grad, Filters<S> sums,
                                         Lookahead& ahead) {
  const int64_t source_step = box.along.source_step, target_step = box.along.target_step;
  const Term *first = box.first_term, *last = box.last_term;
  for_each_few_pixels(box, [&](int64_t source, int64_t target, auto few) OPSPEC_LAMBDA {
    constexpr int kPixels = decltype(few)::value;
    for (int64_t v = 0; v < sums.vectors; ++v, source += kLanes<S>, target += kLanes<S>) {
      Vec<S> incoming[kPixels], total{}, *to = sums.of(v);
#pragma GCC unroll 8
      for (int i = 0; i < kPixels; ++i)
        total += incoming[i] = load(grad + target + i * target_step);
      to[sums.taps] += total;
      ahead.fetch(lines_to_fetch(kPixels));
      for (const Term* term = first; term < last; ++term) {
        const S* from = x + (source + term->offset);
        Vec<S> chains[2] = {to[term->tap], {}};
#pragma GCC unroll 8
        for (int i = 0; i < kPixels; ++i)
          chains[i % 2] += load(from + i * source_step) * incoming[i];
        to[term->tap] = chains[0] + chains[1];
      }
    }
  });
}

// Some rows of some images, for a run of channels.
struct Part {
  Span images, channels, rows;
};

// One thread's access to a part of a tensor, in whole vectors of channels.
template <class S>
class Band {
 public:
  Band(const Images<S>& images, bool channels_last, int64_t most_pixels, int64_t most_channels)
      : images_(images),
        direct_(channels_last && images.holds_sums() && images.channels % kLanes<S> == 0),
        pitch_(direct_ ? images.channels : round_up(most_channels, kLanes<S>)),
        size_(direct_ || !images.data ? 0 : most_pixels * pitch_),
        staged_(size_) {
    if (images.channels % kLanes<S>) fill(staged_.data(), size_, S(0));
  }

  BandLayout layout(const Part& part) const {
    const int64_t row = images_.width * pitch_;
    return {part.rows.begin, pitch_, row, (direct_ ? images_.height : size_of(part.rows)) * row};
  }

  S* data(const Part& part) const {
    if (!direct_) return staged_;
    return images_.sums() + first_pixel(part, 0) * pitch_ + part.channels.begin;
  }

  void read(const Part& part) const {
    for (int64_t i = 0; !direct_ && i < size_of(part.images); ++i) {
      images_.read_pixels(first_pixel(part, i), pixels(part), part.channels.begin,
                          size_of(part.channels), staged_ + i * pixels(part) * pitch_, pitch_);
    }
  }

  void write(const Part& part) const {
    for (int64_t i = 0; !direct_ && i < size_of(part.images); ++i) {
      images_.write_pixels(first_pixel(part, i), pixels(part), part.channels.begin,
                           size_of(part.channels), staged_ + i * pixels(part) * pitch_, pitch_);
    }
  }

  void foresee(const Part& part, Lookahead& ahead) const {
    for (int64_t i = 0; images_.data && i < size_of(part.images); ++i) {
      images_.foresee(first_pixel(part, i), pixels(part), part.channels, ahead);
    }
  }

 private:
  int64_t pixels(const Part& part) const { return size_of(part.rows) * images_.width; }
  int64_t first_pixel(const Part& part, int64_t image) const {
    return ((part.images.begin + image) * images_.height + part.rows.begin) * images_.width;
  }

  const Images<S> images_;
  const bool direct_;
  const int64_t pitch_, size_;
  const Buffer<S> staged_;
};

template <class S>
class Depthwise {
 public:
  explicit Depthwise(const ConvArgs& a)
      : a_(a),
        taps_(a.h.kernel * a.w.kernel),
        channels_(a.groups, a.channels_last ? 256 : kLanes<S>, kLanes<S>),
        band_pixels_(max(256, (a.channels_last ? 128 << 10 : 64 << 10) /
                                  (sizeof(S) * round_up(channels_.longest, kLanes<S>)))),
        images_(a.batch, band_pixels_ / max(a.h.in * a.w.in, a.h.out * a.w.out)),
        // Bands overlap by a window, so they must be a few windows high.
        bands_(a.h.out, max(band_pixels_ / max(a.w.in * a.h.stride, a.w.out),
                            2 * ceil_div(extent_of(a.h), a.h.stride))),
        units_(images_.count * bands_.count),
        forward_(a.h, a.w, false),
        storage_(ceil_div(a.groups, kLanes<S>) * (taps_ + 1)),
        filters_{storage_, ceil_div(a.groups, kLanes<S>), taps_} {
    fill(filters_.scalars(), filters_.size(), S(0));
    for_each_vector_of(filters_, {0, a.groups}, [&](int64_t first, int64_t count, S* to) {
      weights(a.weight).read(first * taps_, taps_, count, to, kLanes<S>);
      if (a.y && a.bias) biases(a.bias).read(first, 1, count, to + taps_ * kLanes<S>, 0);
    });
  }

  void forward() const {
    share_tasks(units_ * channels_.count, unit_cost(), [&](Tasks& tasks) {
      const Band<S> x = input_band(a_.x, read_rows()), y = output_band(a_.y, bands_.longest);
      const Buffer<Term> terms(taps_);
      Lookahead ahead;
      const auto part_at = [&](int64_t i) { return part_of(i % units_, i / units_); };
      while (tasks.advance()) {
        const Part outputs = part_at(tasks.current()), inputs = read_by(outputs);
        x.read(inputs);
        ahead.clear();
        if (tasks.has_next()) x.foresee(read_by(part_at(tasks.next())), ahead);
        y.foresee(outputs, ahead);
        convolve(forward_, x, inputs, y, outputs, terms, ahead);
      }
    });
  }

  // A task is one share of the units of a run of channels. Shares depend on the shape alone.
  void backward() const {
    const Stencils backward(a_.h, a_.w, true);
    const bool sums_filters = a_.dweight || a_.dbias;
    const int64_t shares = max(1, min(units_, ceil_div(32, channels_.count)));
    const int64_t size = ceil_div(channels_.longest, kLanes<S>) * (taps_ + 1);
    const Buffer<Vec<S>> partial(channels_.count * shares * size);
    const int64_t reach = ceil_div(extent_of(a_.h) + a_.h.before, a_.h.stride) + 1;
    const auto work = [&](Tasks& tasks) {
      const Band<S> x = input_band(sums_filters ? a_.x : nullptr, read_rows());
      const Band<S> grad = output_band(a_.grad, bands_.longest + reach);
      const Band<S> dx = input_band(a_.dx, max(bands_.longest * a_.h.stride, last_owned_rows()));
      const Buffer<Term> terms(taps_);
      const Buffer<Vec<S>> unit_sums(size);
      Lookahead ahead;
      const auto first_unit = [&](int64_t share) { return units_ * share / shares; };
      while (tasks.advance()) {
        const int64_t run = tasks.current() / shares, share = tasks.current() % shares;
        const Filters<S> total = shaped_for(channels_[run], partial + tasks.current() * size);
        const Filters<S> sums = shaped_for(channels_[run], unit_sums);
        fill(total.scalars(), total.size(), S(0));
        for (int64_t unit = first_unit(share), end = first_unit(share + 1); unit < end; ++unit) {
          const Part outputs = part_of(unit, run), inputs = read_by(outputs);
          const Part owned = owned_by(outputs), incoming = gradient_for(outputs);
          grad.read(incoming);
          if (sums_filters) x.read(inputs);
          ahead.clear();
          if (unit + 1 < end || tasks.has_next()) {
            const Part next =
                unit + 1 < end ? part_of(unit + 1, run)
                               : part_of(first_unit(tasks.next() % shares), tasks.next() / shares);
            x.foresee(read_by(next), ahead);
            grad.foresee(gradient_for(next), ahead);
          }
          dx.foresee(owned, ahead);
          if (sums_filters) {
            fill(sums.scalars(), sums.size(), S(0));
            forward_.for_each_box(size_of(outputs.images), outputs.rows, x.layout(inputs),
                                  grad.layout(incoming), terms, [&](const Box& box) {
                                    correlate<S>(box, x.data(inputs), grad.data(incoming), sums,
                                                 ahead);
                                  });
            accumulate(sums.scalars(), sums.size(), total.scalars());
          }
          if (a_.dx) convolve(backward, grad, incoming, dx, owned, terms, ahead);
        }
      }
    };
    share_tasks(channels_.count * shares, 2 * ceil_div(units_, shares) * unit_cost(), work);
    for (int64_t run = 0; sums_filters && run < channels_.count; ++run) {
      write_filter_gradients(channels_[run], partial + run * shares * size, shares, size);
    }
  }

 private:
  PixelMatrix<S> weights(const void* data) const {
    return {a_.dtype, const_cast<void*>(data), 1, taps_};
  }
  PixelMatrix<S> biases(const void* data) const { return PixelMatrix<S>::vector(a_.dtype, data); }

  Filters<S> shaped_for(Span channels, Vec<S>* data) const {
    return {data, ceil_div(size_of(channels), kLanes<S>), taps_};
  }

  // Calls visit(first channel, channels, their filters).
  template <class Visit>
  static void for_each_vector_of(Filters<S> filters, Span channels, Visit visit) {
    for (int64_t v = 0; v < filters.vectors; ++v) {
      const int64_t first = channels.begin + v * kLanes<S>;
      visit(first, min(kLanes<S>, channels.end - first), reinterpret_cast<S*>(filters.of(v)));
    }
  }

  int64_t unit_cost() const {
    return images_.longest * bands_.longest * a_.w.out * channels_.longest * (taps_ + 8) / 4;
  }

  // A unit is a band of output rows of one image, or a few whole images.
  Part part_of(int64_t unit, int64_t run) const {
    return {images_[unit / bands_.count], channels_[run], bands_[unit % bands_.count]};
  }

  Part read_by(const Part& outputs) const {
    return {outputs.images, outputs.channels, inputs_reached(a_.h, outputs.rows)};
  }

  // The rows of dx that the unit writes.
  Part owned_by(const Part& outputs) const {
    const auto edge = [&](int64_t row) {
      return row == a_.h.out ? a_.h.in : min(row * a_.h.stride, a_.h.in);
    };
    return {outputs.images, outputs.channels, {edge(outputs.rows.begin), edge(outputs.rows.end)}};
  }

  // The unit's own rows of the gradient, and those that its rows of dx need.
  Part gradient_for(const Part& outputs) const {
    const WindowAxis& h = a_.h;
    const Span owned = owned_by(outputs).rows;
    Span rows = outputs.rows;
    if (size_of(owned) > 0) {
      const int64_t first = first_step_reaching(extent_of(h) - 1 - h.before, h.stride, owned.begin);
      rows.begin = min(rows.begin, first);
      rows.end = max(rows.end, min(h.out, first_step_reaching(-h.before, h.stride, owned.end)));
    }
    return {outputs.images, outputs.channels, rows};
  }

  int64_t read_rows() const { return (bands_.longest - 1) * a_.h.stride + extent_of(a_.h); }
  int64_t last_owned_rows() const {
    return size_of(owned_by({{}, {}, bands_[bands_.count - 1]}).rows);
  }

  Band<S> input_band(const void* data, int64_t rows) const {
    return {Images<S>::input(a_, data), a_.channels_last,
            images_.longest * min(rows, a_.h.in) * a_.w.in, channels_.longest};
  }
  Band<S> output_band(const void* data, int64_t rows) const {
    return {Images<S>::output(a_, data), a_.channels_last,
            images_.longest * min(rows, a_.h.out) * a_.w.out, channels_.longest};
  }

  void convolve(const Stencils& stencils, const Band<S>& source, const Part& read,
                const Band<S>& target, const Part& written, Term* terms, Lookahead& ahead) const {
    const auto filters =
        shaped_for(written.channels, filters_.of(written.channels.begin / kLanes<S>));
    stencils.for_each_box(size_of(written.images), written.rows, source.layout(read),
                          target.layout(written), terms, [&](const Box& box) {
                            gather<S>(box, source.data(read), filters, target.data(written), ahead);
                          });
    target.write(written);
  }

  void write_filter_gradients(Span channels, Vec<S>* partial, int64_t shares, int64_t size) const {
    const Filters<S> total = shaped_for(channels, partial);
    for (int64_t share = 1; share < shares; ++share) {
      accumulate(total.scalars() + share * size * kLanes<S>, total.size(), total.scalars());
    }
    for_each_vector_of(total, channels, [&](int64_t first, int64_t count, const S* from) {
      if (a_.dweight) weights(a_.dweight).write(first * taps_, taps_, count, from, kLanes<S>);
      if (a_.dbias) biases(a_.dbias).write(first, 1, count, from + taps_ * kLanes<S>, 0);
    });
  }

  const ConvArgs& a_;
  const int64_t taps_;
  const Pieces channels_;
  const int64_t band_pixels_;
  const Pieces images_, bands_;
  const int64_t units_;
  const Stencils forward_;
  const Buffer<Vec<S>> storage_;
  const Filters<S> filters_;
};

}  // namespace

void depthwise(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) { Depthwise<decltype(sum)>(a).forward(); });
}

void depthwise_grad(const ConvArgs& a) {
  with_summing_type(a.dtype, [&](auto sum) { Depthwise<decltype(sum)>(a).backward(); });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

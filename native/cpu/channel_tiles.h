// Walks an (outer, channels, inner) tensor in cache-sized tiles, for per-channel sums and maps.
//
// Tiles form a grid: a group is a run of channels, and its chunks cover their values. The grid
// depends on the shape alone, which keeps sums independent of the thread count.
//
// `map` and `reduce` take a function `prepare(fetch)`. It reads its per-channel constants with
// fetch(pointer to the tile's first channel) and returns the body, called as body(offset, count).
// The body of a `map` stores to out + offset.
#pragma once

#include "cpu/streaming.h"
#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

struct Tile {
  int64_t offset, rows, length;  // `rows` runs of `length` elements.
  int64_t channel, channels;
  int64_t count() const { return rows * length / channels; }
};

template <class S>
struct Terms {
  Vec<S> first, second;
  OPSPEC_INLINE void operator+=(const Terms& other) {
    first += other.first;
    second += other.second;
  }
};

// Channels first: a vector holds values of one channel.
template <class S>
class PlanarTiles {
 public:
  static constexpr int64_t kMaxWidth = 1;
  static constexpr bool kGroupsStayCached = true;

  PlanarTiles(int64_t outer, int64_t channels, int64_t inner)
      : outer_(outer),
        channels_(channels),
        inner_(inner),
        pieces_(ceil_div(inner, kTileSize)),
        rows_(max(1, kTileSize / max(inner, 1))) {}

  int64_t width() const { return 1; }
  int64_t next_tile() const { return min(next_group(), kTileSize); }  // How far ahead it starts.
  // The processor finds a long run by itself, but not the scattered short ones of the next tile.
  int64_t lookahead() const { return inner_ < kLongRun ? next_group() : 0; }
  // A `map` runs from the cache, which leaves memory free to fetch the next group, this far ahead.
  int64_t next_group() const { return max(inner_, kLeastAhead); }
  int64_t groups() const { return channels_; }
  int64_t chunks() const { return ceil_div(outer_, rows_) * pieces_; }
  int64_t tile_size() const { return min(rows_, outer_) * min(inner_, kTileSize); }

  Tile tile(int64_t group, int64_t chunk) const {
    const int64_t row = chunk / pieces_ * rows_, start = chunk % pieces_ * kTileSize;
    return {(row * channels_ + group) * inner_ + start, min(rows_, outer_ - row),
            min(kTileSize, inner_ - start), group, 1};
  }

  template <class T, class Prepare>
  void map(Tile tile, const T* out, bool large, Prepare prepare) const {
    // Short runs would leave many lines half streamed, which is slower than not streaming.
    const bool streams = large && tile.length >= kLongRun;
    const auto body = prepare([](const S* value) OPSPEC_LAMBDA { return splat(*value); });
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t start = tile.offset + row * channels_ * inner_;
      for_each_output_vector(out + start, tile.length, streams,
                             [&](int64_t i, auto n) OPSPEC_LAMBDA { body(start + i, n); });
    }
  }

  template <class Prepare>
  void reduce(Tile tile, S* first, S* second, Prepare prepare) const {
    constexpr int kStep = kLanes<S>;
    const auto body = prepare([](const S* value) OPSPEC_LAMBDA { return splat(*value); });
    const int64_t ragged = tile.length % kStep;
    const auto used = lane_numbers<S>() < Int<S>(ragged);
    Terms<S> even{}, odd{};
    for (int64_t row = 0; row < tile.rows; ++row) {
      int64_t i = tile.offset + row * channels_ * inner_;
      const int64_t end = i + tile.length;
      for (; i + 2 * kStep <= end; i += 2 * kStep) {
        even += body(i, Full{});
        odd += body(i + kStep, Full{});
      }
      if (i + kStep <= end) odd += body(i, Full{}), i += kStep;
      if (i < end) {
        const Terms<S> tail = body(i, ragged);
        even += {used ? tail.first : Vec<S>{}, used ? tail.second : Vec<S>{}};
      }
    }
    even += odd;
    *first = sum_lanes<S>(even.first);
    *second = sum_lanes<S>(even.second);
  }

 private:
  static constexpr int64_t kTileSize = 4096, kLongRun = 512, kLeastAhead = 128;
  int64_t outer_, channels_, inner_, pieces_, rows_;
};

// Channels last: a vector holds neighbouring channels.
template <class S>
class InterleavedTiles {
 public:
  static constexpr int64_t kMaxWidth = 1024;
  static constexpr bool kGroupsStayCached = false;

  InterleavedTiles(int64_t outer, int64_t channels)
      : outer_(outer), channels_(channels), rows_(min(256, 65536 / width())) {}

  int64_t width() const { return min(channels_, kMaxWidth); }
  int64_t next_tile() const { return groups() == 1 ? rows_ * channels_ : kMaxWidth; }
  static constexpr int64_t lookahead() { return 0; }
  static constexpr int64_t next_group() { return 0; }
  int64_t groups() const { return ceil_div(channels_, kMaxWidth); }
  int64_t chunks() const { return ceil_div(outer_, rows_); }
  int64_t tile_size() const { return min(rows_, outer_) * width(); }

  Tile tile(int64_t group, int64_t chunk) const {
    const int64_t row = chunk * rows_, channel = group * kMaxWidth;
    const int64_t length = min(kMaxWidth, channels_ - channel);
    return {row * channels_ + channel, min(rows_, outer_ - row), length, channel, length};
  }

  template <class T, class Prepare>
  void map(Tile tile, const T* out, bool large, Prepare prepare) const {
    const int64_t stride = channels_;
    const Aligned whole{{}, large && stride % kLanes<S> == 0 && lanes_to_alignment(out) == 0};
    for (int64_t row = 0, start = tile.offset; row < tile.rows; ++row, start += stride) {
      const auto visit = [=](int64_t c, auto n) OPSPEC_LAMBDA {
        prepare([=](const S* values) OPSPEC_LAMBDA { return load(values + c, n); })(start + c, n);
      };
      int64_t c = 0;
      for (; c + kLanes<S> <= tile.channels; c += kLanes<S>) visit(c, whole);
      if (c < tile.channels) visit(c, tile.channels - c);
    }
  }

  template <class Prepare>
  void reduce(Tile tile, S* first, S* second, Prepare prepare) const {
    const int64_t stride = channels_;
    fill(first, round_up(tile.channels, kLanes<S>), S(0));
    fill(second, round_up(tile.channels, kLanes<S>), S(0));
    // Prefetchers follow one stream a page: so several rows are taken at once, from far apart.
    const int64_t spacing = ceil_div(tile.rows, 4);
    for (int64_t row = 0; row < spacing; ++row) {
      for_each_vector<S>(tile.channels, [=](int64_t c, auto n) OPSPEC_LAMBDA {
        const auto body =
            prepare([=](const S* values) OPSPEC_LAMBDA { return load(values + c, n); });
        Terms<S> sums{};
        for (int64_t r = row; r < tile.rows; r += spacing)
          sums += body(tile.offset + r * stride + c, n);
        store(first + c, load(first + c) + sums.first);
        store(second + c, load(second + c) + sums.second);
      });
    }
  }

 private:
  int64_t outer_, channels_, rows_;
};

// Two numbers for each channel of each chunk.
class Partials {
 public:
  struct Pair {
    double first, second;
  };

  template <class Tiles>
  explicit Partials(const Tiles& tiles)
      : width_(tiles.width()), chunks_(tiles.chunks()), pairs_(tiles.groups() * chunks_ * width_) {}

  Pair* of(int64_t group, int64_t chunk) const {
    return pairs_ + (group * chunks_ + chunk) * width_;
  }

 private:
  int64_t width_, chunks_;
  Buffer<Pair> pairs_;
};

// For each group: gather(group, chunk) on its tiles, then finish(group), then apply(group, chunk).
template <class Tiles, class Gather, class Finish, class Apply>
void sweep(const Tiles& tiles, bool gathers, Gather gather, Finish finish, bool applies,
           bool streams, Apply apply) {
  const int64_t groups = tiles.groups(), chunks = tiles.chunks(), cost = tiles.tile_size();
  if (Tiles::kGroupsStayCached && groups >= 4 * thread_count()) {
    // One trip to memory: the second pass finds the channel in cache.
    return parallel_for(groups, chunks * cost, [&](int64_t group) {
      const Fence fence{streams};
      for (int64_t chunk = 0; gathers && chunk < chunks; ++chunk) gather(group, chunk);
      finish(group);
      for (int64_t chunk = 0; applies && chunk < chunks; ++chunk) apply(group, chunk);
    });
  }
  const int64_t count = groups * chunks;
  if (gathers) parallel_for(count, cost, [&](int64_t i) { gather(i % groups, i / groups); });
  parallel_for(groups, (chunks + 16) * tiles.width(), finish);
  if (!applies) return;
  // From the end, which is what the cache still holds.
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
    const Fence fence{streams};
    for (int64_t i = count - end; i < count - begin; ++i) apply(i % groups, i / groups);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

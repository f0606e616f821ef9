// The matrix product of the planar convolutions: sums += left * right. The right factor is staged
// whole and stays in the second cache. The left is staged a chunk of rows at a time, and a strip of
// those rows is swept along the right one's columns, so that the sums are written in long runs.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/streaming.h"

namespace opspec::cpu::OPSPEC_TARGET {

constexpr int kStripRows = kRegisters * 3 / 8;
constexpr int64_t kChunkRows = 48, kMostDepth = 256, kLeftPitch = kMostDepth + 16;

template <class S>
struct Strip {
  const S *left, *right;
  int64_t right_pitch, depth, columns;  // Columns are computed in whole vectors.
  S* sums;
  int64_t sums_pitch;
  const S* biases;  // One for each row, or null.
  bool adds;        // Otherwise the sums are overwritten.
};

template <int kRows, int kVectors, class S>
OPSPEC_INLINE void multiply_tile(const Strip<S>& strip, int64_t column, Lookahead& ahead) {
  Vec<S> sums[kRows][kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec<S>{};
  }
  const int64_t right_pitch = strip.right_pitch, sums_pitch = strip.sums_pitch;
  const S *left = strip.left, *const last = left + strip.depth, *right = strip.right + column;
  while (left < last) {
    // About a line for each 24 cycles, which is as fast as one core can fetch.
    const S* pause = ahead.fetch(4 * kStripRows / 6) ? left + min(16, last - left) : last;
#pragma GCC unroll 2
    for (; left < pause; ++left, right += right_pitch) {
      Vec<S> factors[kVectors];
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) factors[j] = load(right + j * kLanes<S>);
#pragma GCC unroll 12
      for (int i = 0; i < kRows; ++i) {
        const Vec<S> value = splat(left[i * kLeftPitch]);
#pragma GCC unroll 2
        for (int j = 0; j < kVectors; ++j) sums[i][j] += value * factors[j];
      }
    }
  }

  S* to = strip.sums + column;
  const S* biases = strip.biases;
  const bool adds = strip.adds;
  constexpr int64_t kAhead = 6 * kLanes<S>;
  const int64_t later = column + kAhead < strip.columns
                            ? kAhead
                            : kAhead + kRows * sums_pitch - round_up(strip.columns, kLanes<S>);
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i, to += sums_pitch) {
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) {
      if (j * kVectorBytes % kLineBytes == 0) prefetch(to, later + j * kLanes<S>);
      if (biases) sums[i][j] += biases[i];
      if (adds) sums[i][j] += load(to + j * kLanes<S>);
      store(to + j * kLanes<S>, sums[i][j]);
    }
  }
}

template <int kRows, class S>
__attribute__((noinline)) int multiply_strip(const Strip<S>& strip, Lookahead& ahead) {
  int64_t column = 0;
  for (; column + kLanes<S> < strip.columns; column += 2 * kLanes<S>) {
    multiply_tile<kRows, 2>(strip, column, ahead);
  }
  if (column < strip.columns) multiply_tile<kRows, 1>(strip, column, ahead);
  return kRows;
}

// Multiplies some of the first `rows` rows, and returns how many. A thin strip waits on its own
// sums, so two of middle height are better than a full one and a thin one.
template <class S>
int multiply_some_rows(const Strip<S>& strip, int64_t rows, Lookahead& ahead) {
  constexpr int kThin = kStripRows / 3;
  if (rows >= kStripRows && rows != 4 * kThin) return multiply_strip<kStripRows>(strip, ahead);
  if (rows >= 2 * kThin) return multiply_strip<2 * kThin>(strip, ahead);
  if (rows >= kThin) return multiply_strip<kThin>(strip, ahead);
  return multiply_strip<1>(strip, ahead);
}

// One thread's staged factors.
template <class S>
struct Factors {
  Factors(int64_t most_depth, int64_t most_columns)
      : right_pitch(pitch_for<S>(most_columns)),
        left(kChunkRows * kLeftPitch),
        right(most_depth * right_pitch) {}

  // Call before staging the right factor: stale lanes could be subnormal, which is slow.
  void clear_ragged_lanes(int64_t depth, int64_t columns) const {
    for (int64_t k = 0; columns % kLanes<S> && k < depth; ++k) {
      store(right + k * right_pitch + columns / kLanes<S> * kLanes<S>, Vec<S>{});
    }
  }

  const int64_t right_pitch;
  const Buffer<S> left, right;
  Lookahead ahead;
};

}  // namespace opspec::cpu::OPSPEC_TARGET

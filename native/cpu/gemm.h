// The product of the interleaved convolutions: C += A B, where A(m, k) = a[rows[m] + columns[k]].
// With pixels on one side and (channel, tap) on the other, those offsets read any stride and
// dilation in place. B and C are narrow panels, in whole vectors.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/tasks.h"

namespace opspec::cpu::OPSPEC_TARGET {

constexpr int kMicroRows = 6;
constexpr int kPanelVectors = kRegisters / 8;

template <class S>
constexpr int64_t kPanelWidth = kPanelVectors * kLanes<S>;

template <class S>
struct PanelProduct {
  const S* a;
  const int64_t *rows, *columns;
  int64_t row_count, depth;
  const S* b;  // depth x width
  S* c;        // row_count x width
  int64_t width;
  bool adds;                  // Otherwise C is overwritten.
  int64_t depth_block = 256;  // As much of the depth as the first cache holds of A and B.
};

template <int kVectors, int kRows, class S>
OPSPEC_INLINE void multiply_rows(const PanelProduct<S>& p, int64_t m, int64_t begin, int64_t end) {
  constexpr int kWidth = kVectors * kLanes<S>;
  const S* a[kRows];
  Vec<S> sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    a[i] = p.a + p.rows[m + i];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec<S>{};
  }
  const S* b = p.b + begin * kWidth;
#pragma GCC unroll 2
  for (const int64_t *column = p.columns + begin, *last = p.columns + end; column < last;
       ++column, b += kWidth) {
    const int64_t offset = *column;
    Vec<S> factors[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) factors[j] = load(b + j * kLanes<S>);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec<S> value = splat(a[i][offset]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += value * factors[j];
    }
  }
  S* c = p.c + m * kWidth;
  const bool adds = p.adds || begin > 0;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      S* at = c + i * kWidth + j * kLanes<S>;
      store(at, adds ? load(at) + sums[i][j] : sums[i][j]);
    }
  }
}

template <class S, int kVectors = kPanelVectors>
__attribute__((noinline)) void multiply(const PanelProduct<S>& p, Lookahead& ahead) {
  if constexpr (kVectors > 1) {
    if (p.width < kVectors * kLanes<S>) return multiply<S, kVectors - 1>(p, ahead);
  }
  const int64_t blocks = max(1, ceil_div(p.depth, p.depth_block));
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t begin = p.depth * block / blocks, end = p.depth * (block + 1) / blocks;
    int64_t m = 0;
    for (; m + kMicroRows <= p.row_count; m += kMicroRows) {
      ahead.fetch((end - begin) * kVectors / 32 + 1);
      multiply_rows<kVectors, kMicroRows>(p, m, begin, end);
    }
    for (; m + 4 <= p.row_count; m += 4) multiply_rows<kVectors, 4>(p, m, begin, end);
    for (; m + 2 <= p.row_count; m += 2) multiply_rows<kVectors, 2>(p, m, begin, end);
    if (m < p.row_count) multiply_rows<kVectors, 1>(p, m, begin, end);
  }
}

// Splits each group's channels into panels.
template <class S>
struct Panels {
  int64_t groups, per_group;

  struct Panel {
    int64_t group, within, first, channels, width;
  };

  int64_t in_a_group() const { return ceil_div(per_group, kPanelWidth<S>); }
  int64_t count() const { return groups * in_a_group(); }
  int64_t max_width() const { return min(kPanelWidth<S>, round_up(per_group, kLanes<S>)); }

  // The runs of panels that the tasks of each block take.
  Pieces runs_for(int64_t blocks) const {
    return {count(), ceil_div(count(), cuts_for_threads(blocks, count(), 64 / kPanelWidth<S>, 1))};
  }

  Panel operator[](int64_t i) const {
    const int64_t group = i / in_a_group(), within = i % in_a_group() * kPanelWidth<S>;
    const int64_t channels = min(kPanelWidth<S>, per_group - within);
    return {group, within, group * per_group + within, channels, round_up(channels, kLanes<S>)};
  }
};

}  // namespace opspec::cpu::OPSPEC_TARGET

#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Lanes of two vectors by turns, from the low or high half of each group of kGroup lanes.
template <int kCount, int kHalf, int kGroup = kCount>
struct Interleave {
  static constexpr int lane(int i) {
    return i / kGroup * kGroup + kHalf * kGroup / 2 + i % kGroup / 2 + i % 2 * kCount;
  }
};

// The even or odd groups of kGroup lanes, from two vectors by turns.
template <int kCount, int kOdd, int kGroup>
struct AlternateGroups {
  static constexpr int lane(int i) {
    return (i & ~kGroup) + kOdd * kGroup + (i & kGroup ? kCount : 0);
  }
};

template <class S, int kGroup>
OPSPEC_INLINE void transpose_groups(Vec<S>* rows) {
  constexpr int kCount = kLanes<S>;
  if constexpr (kGroup < kCount) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (i & kGroup) continue;
      const Vec<S> upper = rows[i], lower = rows[i + kGroup];
      rows[i] = shuffle<AlternateGroups<kCount, 0, kGroup>>(upper, lower);
      rows[i + kGroup] = shuffle<AlternateGroups<kCount, 1, kGroup>>(upper, lower);
    }
    transpose_groups<S, 2 * kGroup>(rows);
  }
}

// Shuffles within 16 bytes are the cheapest, so squares of that size are transposed first.
template <class S, int kRounds = sizeof(S) == 4 ? 2 : 1>
OPSPEC_INLINE void transpose_square(Vec<S>* rows) {
  constexpr int kCount = kLanes<S>, kGroup = 16 / sizeof(S);
  Vec<S> mixed[kCount];
#pragma GCC unroll 8
  for (int i = 0; i < kCount; i += 2) {
    const int row = i / kGroup * kGroup + i % kGroup / 2;
    mixed[i] = shuffle<Interleave<kCount, 0, kGroup>>(rows[row], rows[row + kGroup / 2]);
    mixed[i + 1] = shuffle<Interleave<kCount, 1, kGroup>>(rows[row], rows[row + kGroup / 2]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
  if constexpr (kRounds > 1) return transpose_square<S, 1>(rows);
  transpose_groups<S, kGroup>(rows);
}

template <class From, class To, class Count>
OPSPEC_INLINE void transpose_block(const From* from, int64_t from_pitch, int64_t rows,
                                   int64_t columns, To* to, int64_t to_pitch, Count row_count,
                                   Count column_count) {
  Vec<To> square[kLanes<To>];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<To>; ++i) {
    square[i] = i < rows ? load(from + i * from_pitch, column_count) : Vec<To>{};
  }
  transpose_square<Sum<To>>(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<To>; ++i) {
    if (i < columns) store(to + i * to_pitch, square[i], row_count);
  }
}

// to[c * to_pitch + r] = from[r * from_pitch + c]
template <class From, class To>
__attribute__((noinline)) void transpose(const From* from, int64_t from_pitch, int64_t rows,
                                         int64_t columns, To* to, int64_t to_pitch) {
  constexpr int64_t kStep = kLanes<To>;
  // A ragged edge is covered by stepping back over values that are already done.
  const int64_t height = min(rows, kStep), width = min(columns, kStep);
  const auto move = [=](int64_t r, int64_t c) OPSPEC_LAMBDA {
    r = min(r, rows - height);
    c = min(c, columns - width);
    const From* source = from + r * from_pitch + c;
    To* target = to + c * to_pitch + r;
    if (height == kStep && width == kStep) {
      transpose_block(source, from_pitch, kStep, kStep, target, to_pitch, Full{}, Full{});
    } else {
      transpose_block(source, from_pitch, height, width, target, to_pitch, height, width);
    }
  };
  // The inner loop runs along the rows that lie further apart, which prefetchers then follow.
  const bool along_source = from_pitch > to_pitch;
  for (int64_t outer = 0; outer < (along_source ? rows : columns); outer += kStep) {
    for (int64_t inner = 0; inner < (along_source ? columns : rows); inner += kStep) {
      move(along_source ? outer : inner, along_source ? inner : outer);
    }
  }
}

// to[r * to_pitch + c] = from[r * from_pitch + c]
template <class From, class To>
__attribute__((noinline)) void copy_rows(const From* from, int64_t from_pitch, int64_t rows,
                                         int64_t columns, To* to, int64_t to_pitch) {
  for (int64_t r = 0; r < rows; ++r) convert(from + r * from_pitch, columns, to + r * to_pitch);
}

}  // namespace opspec::cpu::OPSPEC_TARGET

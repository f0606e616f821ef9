// Overlaps memory with arithmetic. A task reads many short runs, which the processor's prefetcher
// cannot foresee, so it lists what it needs next and fetches that from its inner loop.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

class Lookahead {
 public:
  void clear() { size_ = 0; }

  // Lists `rows` runs of `bytes`, `pitch` bytes apart. What was listed last is fetched first.
  void add(const void* first, int64_t bytes, int64_t rows, int64_t pitch) {
    if (bytes <= 0 || rows <= 0) return;
    if (pitch - bytes < kLineBytes) bytes += (rows - 1) * pitch, rows = 1;
    for (int64_t row = min(rows, kCapacity - size_) - 1; row >= 0; --row) {
      const std::uintptr_t begin = reinterpret_cast<std::uintptr_t>(first) + row * pitch;
      runs_[size_++] = {begin / kLineBytes * kLineBytes, begin + bytes};
    }
  }

  // Returns whether there was anything to fetch.
  OPSPEC_INLINE bool fetch(int64_t lines) {
    if (size_ == 0) return false;
    do {
      Run& run = runs_[size_ - 1];
      std::uintptr_t at = run.at;
      for (; lines > 0 && at < run.end; --lines, at += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
      }
      run.at = at;
    } while (lines > 0 && --size_ > 0);
    return true;
  }

 private:
  struct Run {
    std::uintptr_t at, end;
  };

  static constexpr int kCapacity = 1024;
  int size_ = 0;
  Run runs_[kCapacity];
};

}  // namespace opspec::cpu::OPSPEC_TARGET

// Sums over every pixel of a batch, in parallel and in an order that the shape alone decides.
#pragma once

#include "cpu/tasks.h"

namespace opspec::cpu::OPSPEC_TARGET {

// A weight gradient with few tiles gives too few tasks, so its blocks are shared out too: by shape,
// never by thread. Each share has sums of its own to add up, which its blocks must outweigh.
class Shares {
 public:
  Shares(int64_t blocks, int64_t tiles) : blocks_(blocks) {
    for (; count * tiles < 32; count *= 2) {
      const int64_t least_blocks = count * tiles < 2 ? 1 : count * tiles < 8 ? 2 : 6;
      if (blocks < 2 * count * least_blocks) break;
    }
  }

  Span operator[](int64_t i) const { return {blocks_ * i / count, blocks_ * (i + 1) / count}; }

  int64_t count = 1;

 private:
  int64_t blocks_;
};

// One thread's places for sums. Task i is tile i % tiles of share i / tiles.
template <class S>
class ShareSums {
 public:
  ShareSums(S* partial, int64_t size) : partial_(partial), size_(size), own_(partial ? 0 : size) {}

  // Zeros, for the task to add to.
  S* start(int64_t task) const {
    S* sums = partial_ ? partial_ + task * size_ : own_;
    fill(sums, size_, S(0));
    return sums;
  }

  // Whether a task's sums are its tile's totals.
  bool are_totals() const { return !partial_; }

 private:
  S* const partial_;
  const int64_t size_;
  const Buffer<S> own_;
};

// Calls work(tasks, share sums) on each thread. Where there are several shares, it then calls
// write(tile, totals); otherwise that is left to `work`, which has them in its cache.
template <class S, class Work, class Write>
void sum_shares(int64_t tiles, int64_t shares, int64_t size, int64_t cost, const Work& work,
                const Write& write) {
  const Buffer<S> partial(shares > 1 ? tiles * shares * size : 0);
  share_tasks(tiles * shares, cost, [&](Tasks& tasks) {
    work(tasks, ShareSums<S>(shares > 1 ? partial.data() : nullptr, size));
  });
  parallel_for(shares > 1 ? tiles : 0, shares * size, [&](int64_t tile) {
    S* totals = partial + tile * size;
    for (int64_t share = 1; share < shares; ++share) {
      accumulate(totals + share * tiles * size, size, totals);
    }
    write(tile, totals);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

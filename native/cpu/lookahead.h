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

// One thread's view of a shared count of tasks. It claims them one early, so that it can look
// ahead.
class Tasks {
 public:
  Tasks(int64_t* claimed, int64_t count, int64_t workers)
      : claimed_(claimed), count_(count), workers_(workers), next_(claim()) {}

  bool advance() {
    current_ = next_ >= 0 ? next_ : claim();
    // Near the end, a task held in reserve would leave another thread idle.
    next_ = current_ + 2 * (workers_ - 1) < count_ - 1 ? claim() : -1;
    return current_ < count_;
  }

  int64_t current() const { return current_; }
  bool has_next() const { return next_ >= 0 && next_ < count_; }
  int64_t next() const { return next_; }

 private:
  int64_t claim() { return __atomic_fetch_add(claimed_, 1, __ATOMIC_RELAXED); }

  int64_t* claimed_;
  int64_t count_, workers_, next_, current_ = 0;
};

// Calls work(tasks) once on each thread that is worth waking. `cost` is as for parallel_ranges.
template <class Work>
void share_tasks(int64_t count, int64_t cost, const Work& work) {
  const int64_t worth = ceil_div(count, ceil_div(kLeastWork, max(cost, 1)));
  const int64_t workers = min(thread_count(), worth);
  int64_t claimed = 0;
  parallel_ranges(workers, kLeastWork, [&](int64_t, int64_t) {
    Tasks tasks(&claimed, count, workers);
    if (tasks.has_next()) work(tasks);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

// Parallel loops whose threads keep their buffers from task to task, and know which comes next.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// The tasks that one thread starts on. They are neighbours, as in the other parallel loops, so a
// thread tends to find in its cache what it wrote in the op before.
struct alignas(kLineBytes) TaskRange {
  int64_t next, end;
};

// One thread's view of the tasks: its own range, then what is left of the others. It claims them
// one early, so that it can look ahead.
class Tasks {
 public:
  Tasks(TaskRange* ranges, int64_t count, int64_t own) : ranges_(ranges), count_(count), own_(own) {
    next_ = claim();
  }

  bool advance() {
    current_ = has_next() ? next_ : claim();
    // A range's last task, if held in reserve, could leave another thread idle.
    const bool reserves = current_ >= 0 && current_ + 2 < range().end;
    next_ = reserves ? claim() : -1;
    return current_ >= 0;
  }

  int64_t current() const { return current_; }
  bool has_next() const { return next_ >= 0; }
  int64_t next() const { return next_; }

 private:
  TaskRange& range() const { return ranges_[(own_ + emptied_) % count_]; }

  int64_t claim() {
    for (; emptied_ < count_; ++emptied_) {
      const int64_t task = __atomic_fetch_add(&range().next, 1, __ATOMIC_RELAXED);
      if (task < range().end) return task;
    }
    return -1;
  }

  TaskRange* const ranges_;
  const int64_t count_, own_;
  int64_t emptied_ = 0, current_ = -1, next_;
};

// Calls work(tasks) once on each thread that is worth waking. `cost` is as for parallel_ranges.
template <class Work>
void share_tasks(int64_t count, int64_t cost, const Work& work) {
  const int64_t worth = ceil_div(count, ceil_div(kLeastWork, max(cost, 1)));
  const int64_t workers = min(thread_count(), worth);
  const Buffer<TaskRange> ranges(workers);
  for (int64_t i = 0; i < workers; ++i)
    ranges[i] = {count * i / workers, count * (i + 1) / workers};
  parallel_ranges(workers, kLeastWork, [&](int64_t worker, int64_t) {
    Tasks tasks(ranges, workers, worker);
    if (tasks.has_next()) work(tasks);
  });
}

// How many ways to cut `size` so that `tasks` become enough for the threads. Each cut repeats some
// work, so pieces stay above `cheap` unless a thread would be idle. No sum may depend on this.
inline int64_t cuts_for_threads(int64_t tasks, int64_t size, int64_t cheap, int64_t least) {
  const int64_t threads = thread_count();
  int64_t cuts = 1;
  while (threads > 1 && tasks * cuts < 4 * threads &&
         size / (2 * cuts) >= (tasks * cuts < threads ? least : cheap)) {
    cuts *= 2;
  }
  return cuts;
}

}  // namespace opspec::cpu::OPSPEC_TARGET

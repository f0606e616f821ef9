// Parallel loops: on a framework's OpenMP threads where that is safe, or else on a pool of our own,
// which a forked child can go on using.
#pragma once

#include <cstdint>

namespace opspec::cpu {

constexpr int kMaxThreads = 1024;

// Counts the calling thread. Starts as the number of CPUs that the process may run on.
int thread_count();
void set_thread_count(int count);

// The functions of an OpenMP runtime that a loop needs, in the form that GCC calls them.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*max_threads)();
  int (*thread_number)();
};

// A framework's idle workers spin, and would take the CPUs from ours. While this object lives, the
// loops of this thread use those workers, unless they are too few or were lost in a fork.
class BorrowedThreads {
 public:
  explicit BorrowedThreads(const OpenMp* runtime);  // Null borrows nothing.
  BorrowedThreads(const BorrowedThreads&) = delete;
  ~BorrowedThreads();
};

using RangeTask = void (*)(const void* closure, std::int64_t begin, std::int64_t end);

// Covers [0, count) in pieces of `grain`, and rethrows a task's exception. While another thread
// has the pool, the caller does all of its own work.
void run_in_parallel(std::int64_t count, std::int64_t grain, RangeTask task, const void* closure);

}  // namespace opspec::cpu

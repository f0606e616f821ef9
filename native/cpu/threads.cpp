#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

#include "common/float_mode.h"

namespace opspec::cpu {
namespace {

int usable_cpus() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::clamp<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
}

// Waking a sleeper costs as much as a small kernel, so wait awake for a moment first.
template <class Ready>
void spin_briefly(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  for (int turn = 1; !ready() && std::chrono::steady_clock::now() < deadline; ++turn) {
    if (turn % 64 == 0) std::this_thread::yield();  // The awaited thread may need this very CPU.
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// Set on a thread while it runs a task, whose own loops then stay on that thread.
thread_local bool in_task = false;

// Each member of a team starts on a share of its own, the same in every loop, so that a tensor
// stays in the caches of the cores that wrote it. A member that has finished helps with the other
// shares.
class Job {
 public:
  Job(std::int64_t count, std::int64_t grain, RangeTask task, const void* closure, int members)
      : count_(count), grain_(grain), task_(task), closure_(closure), members_(members) {
    const std::int64_t pieces = (count - 1) / grain + 1;
    for (int i = 0; i < share_count(); ++i) {
      shares_[i].next.store(pieces * i / share_count(), std::memory_order_relaxed);
      shares_[i].end = pieces * (i + 1) / share_count();
    }
  }

  int members() const { return members_; }

  void work(int member) {
    in_task = true;
    try {
      for (int i = 0; i < share_count(); ++i) finish(shares_[(member + i) % share_count()]);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    in_task = false;
  }

  // On another thread, which must round as the caller of a kernel does.
  void help(int member) {
    const DefaultFloatMode mode;
    work(member);
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr int kMaxShares = 64;
  struct alignas(64) Share {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  int share_count() const { return std::min(members_, kMaxShares); }

  void finish(Share& share) {
    for (std::int64_t piece; !failed_ && (piece = share.next.fetch_add(1)) < share.end;) {
      task_(closure_, piece * grain_, std::min((piece + 1) * grain_, count_));
    }
  }

  const std::int64_t count_, grain_;
  const RangeTask task_;
  const void* const closure_;
  const int members_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Share shares_[kMaxShares];
};

class Pool {
 public:
  void run(Job& job) {
    const std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return job.work(0);
    grow(job.members() - 1);
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      job_ = &job;
      ++generation_;
    }
    posted_.notify_all();
    job.work(0);
    // Workers that have not joined by now never will, so a busy machine cannot hold the job up.
    std::unique_lock<std::mutex> lock(mutex_);
    job_ = nullptr;
    lock.unlock();
    const auto done = [this] { return active_ == 0; };
    spin_briefly(done);
    lock.lock();
    finished_.wait(lock, done);
  }

 private:
  void grow(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this, workers_).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that exist do the work.
    }
  }

  void serve(int id) {
    std::uint64_t seen = 0;
    const auto posted = [&] { return generation_ != seen; };
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      posted_.wait(lock, posted);
      seen = generation_;
      Job* job = job_;
      if (!job || id + 1 >= job->members()) continue;
      ++active_;
      lock.unlock();
      job->help(id + 1);
      lock.lock();
      if (--active_ == 0) finished_.notify_one();
      lock.unlock();
      spin_briefly(posted);
    }
  }

  std::mutex owner_, mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  std::atomic<std::uint64_t> generation_{0};
  std::atomic<int> active_{0};
  int workers_ = 0;
};

std::atomic<int> threads{usable_cpus()};

// OpenMP waits for ever for workers that a fork left behind. Only Linux can tell whether this
// process was forked before it loaded us.
bool may_be_forked() {
  std::FILE* file = std::fopen("/proc/self/stat", "r");
  if (!file) return true;
  char line[1024] = {};
  const bool read = std::fread(line, 1, sizeof line - 1, file) > 0;
  std::fclose(file);
  const char* after_name = read ? std::strrchr(line, ')') : nullptr;
  constexpr unsigned kForkedWithoutExec = 0x40;
  unsigned flags;
  return !after_name || std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
         flags == 0 || (flags & kForkedWithoutExec);
}

bool forked = may_be_forked();
thread_local const OpenMp* borrowed = nullptr;

// The whole team is always asked for, as GNU's runtime ends the workers that a region leaves out.
void run_on(const OpenMp& runtime, Job& job) {
  struct Region {
    const OpenMp& runtime;
    Job& job;
  } region{runtime, job};
  const auto body = [](void* data) {
    const Region& own = *static_cast<Region*>(data);
    const int member = own.runtime.thread_number();
    if (member == 0) return own.job.work(0);
    if (member < own.job.members()) own.job.help(member);
  };
  runtime.parallel(body, &region, 0, 0);
}

// Never destroyed: workers outlive static destructors, and a child inherits locks without owners.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    pool = new Pool;
  });
  return new Pool;
}();

}  // namespace

BorrowedThreads::BorrowedThreads(const OpenMp* runtime) { borrowed = forked ? nullptr : runtime; }
BorrowedThreads::~BorrowedThreads() { borrowed = nullptr; }

int thread_count() { return threads; }

void set_thread_count(int count) {
  if (count < 1 || count > kMaxThreads) {
    throw std::invalid_argument("the thread count must be from 1 to " +
                                std::to_string(kMaxThreads) + ", got " + std::to_string(count));
  }
  threads = count;
}

void run_in_parallel(std::int64_t count, std::int64_t grain, RangeTask task, const void* closure) {
  if (count <= 0) return;
  const auto helpers = static_cast<int>(std::min<std::int64_t>(threads - 1, (count - 1) / grain));
  if (helpers == 0 || in_task) return task(closure, 0, count);
  Job job(count, grain, task, closure, helpers + 1);
  if (borrowed && borrowed->max_threads() >= threads) {
    run_on(*borrowed, job);
  } else {
    pool->run(job);
  }
  job.rethrow();
}

}  // namespace opspec::cpu

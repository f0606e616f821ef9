// Stores that bypass the cache. An ordinary store first reads the line that it replaces, which is
// a third or more of a memory-bound kernel's traffic.
#pragma once

#include "cpu/support.h"

namespace opspec::cpu::OPSPEC_TARGET {

// Below this size an output is worth more in the cache, where the next op finds it.
template <class T>
constexpr bool worth_streaming(int64_t size) {
  return size * int64_t{sizeof(T)} >= 12 << 20;
}

template <class T>
OPSPEC_INLINE int64_t lanes_to_alignment(const T* pointer) {
  return -(reinterpret_cast<std::uintptr_t>(pointer) / sizeof(T)) % kLanes<T>;
}

// Like for_each_vector, for a body that stores to out + i. A task that streams must hold a Fence.
template <class T, class Body>
OPSPEC_INLINE void for_each_output_vector(const T* out, int64_t size, bool streams, Body body) {
  int64_t i = 0, edge = streams ? lanes_to_alignment(out) : 0;
  // Two rounds, so that the head and the tail share one copy of the partial body.
#pragma GCC unroll 1
  for (int round = 0; round < 2; ++round) {
    if (edge > size - i) edge = size - i;
    if (edge) body(i, edge);
    for (i += edge; i + kLanes<T> <= size; i += kLanes<T>) body(i, Aligned{{}, streams});
    edge = size - i;
  }
}

// The address need not exist.
template <class T>
OPSPEC_INLINE void prefetch(const T* base, int64_t offset) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// kSize elements from base + offset.
template <int kSize, class T>
OPSPEC_INLINE void prefetch_run(const T* base, int64_t offset) {
#pragma GCC unroll 8
  for (int i = 0; i < kSize; i += kLineBytes / sizeof(T)) prefetch(base, offset + i);
}

// How many elements ahead a loop that runs through memory should fetch.
template <class T>
constexpr int64_t kFetchAhead = 2048 / sizeof(T);

// Makes this thread's streamed stores visible to others when it goes out of scope.
struct Fence {
  bool streams;
  ~Fence() {
#ifdef __x86_64__
    if (streams) _mm_sfence();
#endif
  }
};

template <class From, class To>
OPSPEC_INLINE void write_out(const From* from, int64_t size, To* to, bool streams) {
  for_each_output_vector(to, size, streams, [=](int64_t i, auto n) OPSPEC_LAMBDA {
    convert_vector(from + i, to + i, n);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

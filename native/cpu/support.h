// What every CPU kernel uses: buffers, parallel loops and the choice of element type.
#pragma once

#include <cstdlib>

#include "cpu/memory.h"
#include "cpu/threads.h"
#include "cpu/vector.h"

namespace opspec::cpu::OPSPEC_TARGET {

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int64_t size_of(Span span) { return span.end - span.begin; }
constexpr Span shifted(Span span, int64_t by) { return {span.begin + by, span.end + by}; }
constexpr Span overlap(Span a, Span b) {
  const int64_t begin = max(a.begin, b.begin);
  return {begin, max(begin, min(a.end, b.end))};
}

// [0, size) cut evenly into the fewest pieces of at most `most`, each starting at a multiple of
// `unit`. A piece may always be one unit long.
struct Pieces {
  Pieces(int64_t size, int64_t most, int64_t unit = 1)
      : count(size > 0 && size <= most ? 1 : ceil_div(ceil_div(size, unit), max(1, most / unit))),
        longest(min(size, ceil_div(ceil_div(size, unit), max(1, count)) * unit)),
        size_(size) {}

  Span operator[](int64_t i) const { return {i * longest, min((i + 1) * longest, size_)}; }

  const int64_t count, longest;

 private:
  const int64_t size_;
};

constexpr int64_t kLineBytes = 64;

// An odd number of cache lines, so that rows do not crowd into a few of the cache's sets.
template <class S>
constexpr int64_t pitch_for(int64_t columns) {
  constexpr int64_t kLine = kLineBytes / sizeof(S);
  return (ceil_div(columns, kLine) | 1) * kLine;
}

// Less than this, in elements streamed, is not worth handing to another thread.
constexpr int64_t kLeastWork = 1 << 15;

// Uninitialised.
template <class E>
class Buffer {
 public:
  explicit Buffer(int64_t size) : data_(static_cast<E*>(allocate(size, sizeof(E)))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }
  operator E*() const { return data_; }
  E* data() const { return data_; }

 private:
  E* data_;
};

// Calls body(begin, end) over [0, count); an item costs about as much as streaming `cost` elements.
// The ranges vary with the thread count, so no sum may span items.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kPiecesPerThread = 16;
  const int64_t grain =
      max(ceil_div(kLeastWork, max(cost, 1)), count / (kPiecesPerThread * thread_count()));
  const RangeTask task = [](const void* closure, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  run_in_parallel(count, grain, task, &body);
}

template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  parallel_ranges(count, cost, [&body](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// Calls body with a value of the dtype's element type.
template <class Body>
auto with_element_type(OpspecDtype dtype, Body body) {
  switch (dtype) {
    case OPSPEC_FLOAT16:
      return body(Half{});
    case OPSPEC_BFLOAT16:
      return body(Brain{});
    case OPSPEC_FLOAT32:
      return body(float{});
    default:
      return body(double{});
  }
}

// For each of `size` positions, the items that refer to it, in the order given.
template <class Item>
class InverseMap {
 public:
  // visit(add) must call add(position, item) at most `capacity` times, and is run twice.
  template <class Visit>
  InverseMap(int64_t size, int64_t capacity, Visit visit) : starts_(size + 2), items_(capacity) {
    std::memset(starts_, 0, (size + 2) * sizeof(int64_t));
    visit([this](int64_t position, Item) { ++starts_[position + 2]; });
    for (int64_t i = 2; i < size + 2; ++i) starts_[i] += starts_[i - 1];
    visit([this](int64_t position, Item item) { items_[starts_[position + 1]++] = item; });
  }

  struct Range {
    const Item *first, *last;
    const Item* begin() const { return first; }
    const Item* end() const { return last; }
  };

  Range operator[](int64_t position) const {
    return {items_ + starts_[position], items_ + starts_[position + 1]};
  }

 private:
  Buffer<int64_t> starts_;
  Buffer<Item> items_;
};

}  // namespace opspec::cpu::OPSPEC_TARGET

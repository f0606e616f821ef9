// Vectors of the target's width, on the compiler's vector extensions.
//
// Everything that includes this is compiled once per target, in the namespace OPSPEC_TARGET. It
// must instantiate no out-of-line template from outside that namespace (std::vector, say): the
// linker would keep one target's copy for all.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/arithmetic.h"

#define OPSPEC_LAMBDA __attribute__((always_inline))

namespace opspec::cpu::OPSPEC_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

enum class Half : std::uint16_t {};
enum class Brain : std::uint16_t {};

// The type that sums of T are held in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Sum<T>);

template <class E, int kCount>
struct VectorOf {
  typedef E type __attribute__((vector_size(sizeof(E) * kCount)));
};

// As many E as a vector of T has lanes.
template <class E, class T>
using Lanes = typename VectorOf<E, kLanes<T>>::type;

template <class T>
using Vec = Lanes<Sum<T>, T>;

template <class T>
using Int = std::conditional_t<std::is_same_v<T, double>, std::int64_t, std::int32_t>;

template <class T>
using Ints = Lanes<Int<T>, T>;

// In place of a lane count: the whole vector.
struct Full {};

// A whole vector that, if `streams`, is aligned and is stored past the cache.
struct Aligned : Full {
  bool streams;
};

template <class S>
OPSPEC_INLINE Vec<S> splat(S value) {
  return value - Vec<S>{};
}

template <class T, int... kI>
OPSPEC_INLINE Ints<T> lane_numbers(std::integer_sequence<int, kI...>) {
  return Ints<T>{kI...};
}

template <class T>
OPSPEC_INLINE Ints<T> lane_numbers() {
  return lane_numbers<T>(std::make_integer_sequence<int, kLanes<T>>{});
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, class V, int... kI>
OPSPEC_INLINE V shuffle(V a, V b, std::integer_sequence<int, kI...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kI)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(kI)...});
#endif
}

template <class Pick, class V>
OPSPEC_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int kBit>
struct FlipBit {
  static constexpr int lane(int i) { return i ^ kBit; }
};

template <class S, int kBit = kLanes<S> / 2>
OPSPEC_INLINE S sum_lanes(Vec<S> v) {
  if constexpr (kBit == 0) {
    return v[0];
  } else {
    return sum_lanes<S, kBit / 2>(v + shuffle<FlipBit<kBit>>(v, v));
  }
}

// Whether any lane of a comparison's result is true.
template <class V>
OPSPEC_INLINE bool any_lane(V mask) {
  bool found = false;
  for (unsigned i = 0; i < sizeof mask / sizeof mask[0]; ++i) found |= mask[i] != 0;
  return found;
}

template <class V, class E>
OPSPEC_INLINE V load_raw(const E* from, Full) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Copies at most 2 * kPiece bytes, a multiple of kLeast, as two pieces that may overlap. Calling
// memcpy would cost more than the copy, and would spill every vector register.
template <std::size_t kPiece, std::size_t kLeast>
OPSPEC_INLINE void copy_short(const char* from, std::size_t bytes, char* to) {
  if (bytes >= kPiece) {
    std::memcpy(to, from, kPiece);
    std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
  } else if constexpr (kPiece > kLeast) {
    copy_short<kPiece / 2, kLeast>(from, bytes, to);
  }
}

template <std::size_t kMost, std::size_t kLeast>
OPSPEC_INLINE void copy_few(const void* from, std::size_t bytes, void* to) {
  copy_short<kMost / 2, kLeast>(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}

// Touches only `count` elements; the other lanes are zero.
template <class V, class E>
OPSPEC_INLINE V load_raw(const E* from, int64_t count) {
#if defined(__AVX512F__)
  const std::uint32_t mask = (1u << count) - 1;
  if constexpr (sizeof(E) == 8) return (V)_mm512_maskz_loadu_pd(mask, from);
  if constexpr (sizeof(E) == 4 && sizeof(V) == 64) return (V)_mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(E) == 2) return (V)_mm256_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(E) == 1 && sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(mask, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto mask = lane_numbers<float>() < int(count * sizeof(E) / 4);
    return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask);
  }
#endif
  V v{};
  copy_few<sizeof v, sizeof(E)>(from, count * sizeof(E), &v);
  return v;
}

template <class E, class V>
OPSPEC_INLINE void store_raw(E* to, V v, Full) {
  std::memcpy(to, &v, sizeof v);
}

template <class E, class V>
OPSPEC_INLINE void store_raw(E* to, V v, [[maybe_unused]] Aligned how) {
// AddressSanitizer cannot see a streamed store.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
  if (how.streams) {
    if constexpr (sizeof v == 16) return _mm_stream_si128((__m128i*)to, (__m128i)v);
    if constexpr (sizeof v == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)v);
    if constexpr (sizeof v == 64) return _mm512_stream_si512((__m512i*)to, (__m512i)v);
  }
#endif
  store_raw(to, v, Full{});
}

template <class E, class V>
OPSPEC_INLINE void store_raw(E* to, V v, int64_t count) {
#if defined(__AVX512F__)
  const std::uint32_t mask = (1u << count) - 1;
  if constexpr (sizeof(E) == 8) return _mm512_mask_storeu_pd(to, mask, (__m512d)v);
  if constexpr (sizeof(E) == 4 && sizeof v == 64) return _mm512_mask_storeu_ps(to, mask, (__m512)v);
  if constexpr (sizeof(E) == 2) return _mm256_mask_storeu_epi16(to, mask, (__m256i)v);
  if constexpr (sizeof(E) == 1 && sizeof v == 16) return _mm_mask_storeu_epi8(to, mask, (__m128i)v);
#endif
  // AVX2's masked store is left out: on AMD it is slower than this.
  copy_few<sizeof v, sizeof(E)>(&v, count * sizeof(E), to);
}

// Conversions of small non-negative integers. GCC would move the bytes one at a time.
template <class T, class V>
OPSPEC_INLINE Ints<T> widen_ints(V small) {
#if defined(__AVX512F__)
  if constexpr (sizeof small == 16)
    return (Ints<T>)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)small);
#elif defined(__AVX2__)
  if constexpr (sizeof small == 8) return (Ints<T>)_mm256_cvtepu8_epi32(__m128i{(long long)small});
#endif
  return __builtin_convertvector(small, Ints<T>);
}

template <class E, class T>
OPSPEC_INLINE Lanes<E, T> narrow_ints(Ints<T> v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Lanes<E, T>) == 8) {
    const __m128i words = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                           _mm256_extracti128_si256((__m256i)v, 1));
    return (Lanes<E, T>)_mm_packus_epi16(words, words)[0];
  }
#endif
  return __builtin_convertvector(v, Lanes<E, T>);
}

using Bits16 = Lanes<std::uint16_t, float>;
using Bits32 = Lanes<std::uint32_t, float>;

OPSPEC_INLINE Bits32 zero_extend(Bits16 bits) {
#if defined(__AVX512F__)
  return (Bits32)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return (Bits32)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Bits32);
#endif
}

OPSPEC_INLINE Vec<float> widen(Bits16 bits, Brain) { return (Vec<float>)(zero_extend(bits) << 16); }

OPSPEC_INLINE Bits16 narrow(Vec<float> v, Brain) {
  const auto bits = (Bits32)v;
  const Bits32 nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  return __builtin_convertvector((v != v ? bits | 0x400000 : nearest_even) >> 16, Bits16);
}

OPSPEC_INLINE Vec<float> widen(Bits16 half, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)half);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)half);
#else
  const Bits32 bits = zero_extend(half), magnitude = bits & 0x7fff;
  const Bits32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits32 special = (magnitude << 13) | 0x7f800000;
  const auto tiny =
      (Bits32)(__builtin_convertvector((Ints<float>)magnitude, Vec<float>) * 0x1p-24f);
  const Bits32 wide = magnitude < 0x400 ? tiny : (magnitude < 0x7c00 ? normal : special);
  return (Vec<float>)(wide | (bits & 0x8000) << 16);
#endif
}

OPSPEC_INLINE Bits16 narrow(Vec<float> v, Half) {
#if defined(__AVX512F__)
  return (Bits16)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Bits16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits32 bits = (Bits32)v, magnitude = bits & 0x7fffffff;
  const auto size = (Vec<float>)magnitude;
  const Bits32 normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats just above a half are 2^-24 apart, as subnormal halves are, so this addition rounds.
  const Bits32 tiny = (Bits32)(size + 0.5f) - 0x3f000000;
  const Bits32 special = v != v ? Bits32{} + 0x7e00 : Bits32{} + 0x7c00;
  const Bits32 half = size < 0x1p-14f ? tiny : (size < 0x1p16f ? normal : special);
  return __builtin_convertvector(half | ((bits >> 16) & 0x8000), Bits16);
#endif
}

// Loads and stores convert between T and its summing type.
template <class T, class Count = Full>
OPSPEC_INLINE Vec<T> load(const T* from, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    return widen(load_raw<Bits16>(from, count), T{});
  } else {
    return load_raw<Vec<T>>(from, count);
  }
}

template <class T, class Count = Full>
OPSPEC_INLINE void store(T* to, Vec<T> v, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    store_raw(to, narrow(v, T{}), count);
  } else {
    store_raw(to, v, count);
  }
}

template <class T>
OPSPEC_INLINE Sum<T> load_one(const T* from) {
  if constexpr (sizeof(T) == 2) {
    return widen(Bits16{static_cast<std::uint16_t>(*from)}, T{})[0];
  } else {
    return *from;
  }
}

template <class T>
OPSPEC_INLINE void store_one(T* to, Sum<T> value) {
  if constexpr (sizeof(T) == 2) {
    *to = static_cast<T>(narrow(splat(value), T{})[0]);
  } else {
    *to = value;
  }
}

// Calls body(i, count) for each vector of [0, size). The tail runs the same arithmetic as the rest.
template <class T, class Body>
OPSPEC_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, Full{});
  if (i < size) body(i, size - i);
}

// The same, but a ragged end is covered by stepping back, so the body may see an element twice.
template <class T, class Body>
OPSPEC_INLINE void for_each_overlapping_vector(int64_t size, Body body) {
  const int64_t last = size - kLanes<T>;
  if (last < 0) {
    if (size > 0) body(0, size);
    return;
  }
  for (int64_t i = 0; i < last; i += kLanes<T>) body(i, Full{});
  body(last, Full{});
}

// Calls body(i, how many vectors, lanes of each): several vectors at once where there are some.
template <class T, class Body>
OPSPEC_INLINE void for_each_few_vectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + 4 * kLanes<T> <= size; i += 4 * kLanes<T>) {
    body(i, std::integral_constant<int, 4>{}, Full{});
  }
  for_each_vector<T>(size - i, [&](int64_t j, auto n) OPSPEC_LAMBDA {
    body(i + j, std::integral_constant<int, 1>{}, n);
  });
}

// Between equal types it moves the bits untouched.
template <class From, class To, class Count>
OPSPEC_INLINE void convert_vector(const From* from, To* to, Count count) {
  if constexpr (std::is_same_v<From, To> && sizeof(To) == 2) {
    store_raw(to, load_raw<Bits16>(from, count), count);
  } else {
    store(to, load(from, count), count);
  }
}

// The two must not overlap.
template <class From, class To>
OPSPEC_INLINE void convert(const From* from, int64_t size, To* to) {
  for_each_overlapping_vector<To>(
      size, [=](int64_t i, auto n) OPSPEC_LAMBDA { convert_vector(from + i, to + i, n); });
}

template <class T>
OPSPEC_INLINE void fill(T* to, int64_t size, Sum<T> value) {
  for_each_vector<T>(size,
                     [=](int64_t i, auto n) OPSPEC_LAMBDA { store(to + i, splat(value), n); });
}

template <class T>
OPSPEC_INLINE void accumulate(const T* from, int64_t size, Sum<T>* to) {
  for_each_vector<T>(size, [=](int64_t i, auto n) OPSPEC_LAMBDA {
    store(to + i, load(to + i, n) + load(from + i, n), n);
  });
}

}  // namespace opspec::cpu::OPSPEC_TARGET

// Vectors as wide as the instruction set that this is compiled for, and functions on them.
// The operators are GCC's and Clang's vector extensions, so one text serves them all.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#ifdef __AVX512BW__  // elsewhere only weight_formats.h needs it, and it is slow to read
#include <immintrin.h>
#endif

#define NNJAX_INLINE inline __attribute__((always_inline))
#define NNJAX_UNROLL _Pragma("GCC unroll 16")

namespace nnjax {

// A product keeps kRows x 2 vectors of sums in registers, beside two of weights and one input.
#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRows = 6;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4, kRows = 6;
#else
constexpr int kLanes = 4, kRows = 4;
#endif
constexpr int kPanel = 2 * kLanes;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Into the second-level cache. An address need not be valid, so it is a number and not a pointer.
NNJAX_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
}

template <class V = Floats>
NNJAX_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
NNJAX_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

NNJAX_INLINE Floats all(float x) { return x - Floats{}; }
NNJAX_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
NNJAX_INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

NNJAX_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

#ifdef __AVX512BW__
NNJAX_INLINE Floats load_part(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}

NNJAX_INLINE void store_part(float* to, Floats v, int count) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, v);
}
#else
NNJAX_INLINE Floats load_part(const float* from, int count) {
#if defined(__AVX2__) && !defined(__clang__)
  return __builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(from),
                                      lane_numbers() < count);
#else
  Floats v = {};
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
#endif
}

NNJAX_INLINE void store_part(float* to, Floats v, int count) {
#if defined(__AVX2__) && !defined(__clang__)
  __builtin_ia32_maskstoreps256(reinterpret_cast<Floats*>(to), lane_numbers() < count, v);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
#endif
}
#endif

// As many floats as are `left` in a row, at least one and up to a vector's worth. The rest are 0.
NNJAX_INLINE Floats load(const float* from, int64_t left) {
  return __builtin_expect(left >= kLanes, true) ? load(from) : load_part(from, left);
}

NNJAX_INLINE void store(float* to, Floats v, int64_t left) {
  __builtin_expect(left >= kLanes, true) ? store(to, v) : store_part(to, v, left);
}

// Combines all lanes, by halves.
template <class V, class Combine>
NNJAX_INLINE float fold(V v, Combine combine) {
  if constexpr (sizeof v == 2 * sizeof(float)) {
    return combine(v[0], v[1]);
  } else {
    typedef float Half __attribute__((vector_size(sizeof v / 2)));
    Half halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

NNJAX_INLINE float total(Floats v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

NNJAX_INLINE float largest(Floats v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this leaves a float no bits below 1, so the low bits hold the nearest integer.
constexpr float kRounder = 0x1.8p23f;

// e^x = 2^n e^r, with |r| <= ln(2) / 2 and Taylor's series to r^7. NaN stays NaN.
NNJAX_INLINE Floats exp(Floats x) {
  Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = all(1.0f / 5040);
  NNJAX_UNROLL
  for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f}) {
    series = series * r + 1 / factorial;
  }
  Floats y = series * (Floats)(((Words)rounded + 127) << 23);
  return x < -87 ? all(0) : x > 88 ? all(INFINITY) : y;
}

// 2^x for x up to about 0, as a softmax needs: Taylor's series of 2^r to r^6. NaN stays NaN.
NNJAX_INLINE Floats exp2_of_negative(Floats x) {
  x = larger(all(-127), x);  // where the exponent's bits are all 0
  Floats rounded = x + kRounder, r = x - (rounded - kRounder), series = all(1.54035304e-4f);
  NNJAX_UNROLL
  for (float c :
       {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.0f}) {
    series = series * r + c;
  }
  return series * (Floats)(((Words)rounded + 127) << 23);
}

// Exchanges the two blocks of `Size` lanes that lie off the diagonal, in each square of four.
template <int Size, size_t... Lane>
NNJAX_INLINE void swap_blocks(Words& a, Words& b, std::index_sequence<Lane...>) {
#ifdef __clang__
#define NNJAX_SHUFFLE(lane) __builtin_shufflevector(a, b, (lane)...)
#else
#define NNJAX_SHUFFLE(lane) __builtin_shuffle(a, b, Words{(lane)...})
#endif
  const Words upper = NNJAX_SHUFFLE(Lane & Size ? kLanes + Lane - Size : Lane);
  b = NNJAX_SHUFFLE(Lane & Size ? kLanes + Lane : Lane + Size);
  a = upper;
}

template <int Size = kLanes / 2>
NNJAX_INLINE void transpose(Words (&square)[kLanes]) {
  NNJAX_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    if (!(n & Size))
      swap_blocks<Size>(square[n], square[n | Size], std::make_index_sequence<kLanes>());
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

// Calls `body` with `count`, from 1 to Most, as a constant that its loops can be unrolled by.
template <int Most, class Body>
NNJAX_INLINE void with_constant(int64_t count, Body body) {
  if (count >= Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace nnjax

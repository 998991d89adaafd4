// Vectors as wide as the instruction set that this is compiled for, and functions on them.
// The operators are GCC's and Clang's vector extensions, so one text serves every form.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#ifdef __AVX2__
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
#else
constexpr int kLanes = 4, kRows = 4;
#endif
constexpr int kPanel = 2 * kLanes;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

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

// As many floats as are `left` in a row, at least one and up to a vector's worth. The rest are 0.
NNJAX_INLINE Floats load(const float* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, true)) return load(from);
#if defined(__AVX512BW__)
  return _mm512_maskz_loadu_ps((1 << left) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < int32_t(left)));
#else
  return Floats{from[0], left > 1 ? from[1] : 0, left > 2 ? from[2] : 0, 0};
#endif
}

NNJAX_INLINE void store(float* to, Floats v, int64_t left) {
  if (__builtin_expect(left >= kLanes, true)) return store(to, v);
  for (int lane = 0; lane < left; ++lane) to[lane] = v[lane];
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
  for (float c : {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.0f}) {
    series = series * r + c;
  }
  return series * (Floats)(((Words)rounded + 127) << 23);
}

NNJAX_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// In the order of ACTIVATIONS in library.py.
enum class Activation { identity, relu, relu_squared, silu, sigmoid, tanh, gelu, gelu_tanh, end };

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::relu:
      return larger(all(0), x);
    case Activation::relu_squared:
      return larger(all(0), x) * larger(all(0), x);
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:  // near 0 the subtraction would cancel, and the series is exact
      return magnitude(x) < 0.1f ? x + x * x * x * (x * x * (2.0f / 15) - 1.0f / 3)
                                 : 2 * sigmoid(2 * x) - 1;
    case Activation::gelu: {  // Abramowitz and Stegun, formula 7.1.26
      Floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x)), series = {};
      for (float c : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = (series + c) * t;
      }
      Floats tail = 0.5f * series * exp(-0.5f * x * x);
      return x * (x < 0 ? tail : 1 - tail);
    }
    case Activation::gelu_tanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    default:
      return x;
  }
}

// Calls `body` with `count`, from 1 to Most, as a constant that its loops can be unrolled by.
template <int Most, class Body>
NNJAX_INLINE void with_constant(int64_t count, Body body) {
  if (count >= Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace nnjax

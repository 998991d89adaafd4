// The three widths of weights: how inputs are encoded for each, and one step of a product.
//
// `encode` converts a group of kGroup inputs and returns their scale. `add` multiplies kStep inputs
// by a vector of outputs' weights, in which each lane holds the kStep weights of one output.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "vectors.h"

namespace nnjax {

constexpr int kGroup = 64;

struct FloatInputs {
  using Input = float;
  using Sum = Floats;

  static float encode(const Floats* x, Input* to) {
    std::memcpy(to, x, kGroup * sizeof(float));
    return 1;
  }
};

struct F32 : FloatInputs {
  using Weight = float;
  static constexpr int kStep = 1;

  static NNJAX_INLINE Sum add(Sum sum, const Weight* w, const Input* x) {
    return sum + load(w) * x[0];
  }
};

#ifdef __AVX512BF16__
struct BF16 {
  using Weight = uint16_t;
  using Input = uint16_t;
  using Sum = Floats;
  static constexpr int kStep = 2;

  static float encode(const Floats* x, Input* to) {
    for (int n = 0; n < kGroup / kLanes; ++n) store(to + n * kLanes, _mm512_cvtneps_pbh(x[n]));
    return 1;
  }

  static NNJAX_INLINE Sum add(Sum sum, const Weight* w, const Input* x) {
    return _mm512_dpbf16_ps(sum, load<__m512bh>(w), (__m512bh)(Ints{} + load<int32_t>(x)));
  }
};
#else
struct BF16 : FloatInputs {  // a bfloat16 is the upper half of a float
  using Weight = uint16_t;
  static constexpr int kStep = 2;

  static NNJAX_INLINE Sum add(Sum sum, const Weight* w, const Input* x) {
    Words pairs = load<Words>(w);
    return sum + (Floats)(pairs << 16) * x[0] + (Floats)(pairs & 0xffff0000) * x[1];
  }
};
#endif

#ifdef __AVX2__
// Inputs get 16 bits. A Transformer has a few huge ones, beside which 8 would lose the others.
struct Int8 {
  using Weight = int8_t;
  using Input = int16_t;
  using Sum = Ints;  // at most 64 x 128 x 32,767, which fits
  static constexpr int kStep = 2;

  static float encode(const Floats* x, Input* to) {
    Floats top = all(1e-30f), poison = {};  // NaN if an input is not finite
    for (int n = 0; n < kGroup / kLanes; ++n) {
      top = larger(magnitude(x[n]), top);
      poison += x[n] * 0;
    }
    float scale = largest(top) / 32767;
    for (int n = 0; n < kGroup / kLanes; ++n) {
      const Ints rounded = (Ints)(x[n] * (1 / scale) + kRounder);
      store(to + n * kLanes, __builtin_convertvector(rounded, Shorts));
    }
    return scale + total(poison);
  }

  static NNJAX_INLINE Sum add(Sum sum, const Weight* w, const Input* x) {
    Ints pair = Ints{} + load<int32_t>(x);
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, _mm512_cvtepi8_epi16(load<__m256i>(w)),
                                     (__m512i)pair);
#elif defined(__AVX512BW__)
    return sum + (Ints)_mm512_madd_epi16(_mm512_cvtepi8_epi16(load<__m256i>(w)), (__m512i)pair);
#else
    return sum + (Ints)_mm256_madd_epi16(_mm256_cvtepi8_epi16(load<__m128i>(w)), (__m256i)pair);
#endif
  }
};
#else
struct Int8 : FloatInputs {
  using Weight = int8_t;
  static constexpr int kStep = 2;

  static NNJAX_INLINE Sum add(Sum sum, const Weight* w, const Input* x) {
    Words pairs = __builtin_convertvector(load<Halves>(w), Words);
    Floats first = __builtin_convertvector((Ints)(pairs << 24) >> 24, Floats);
    Floats second = __builtin_convertvector((Ints)(pairs << 16) >> 24, Floats);
    return sum + first * x[0] + second * x[1];
  }
};
#endif

}  // namespace nnjax

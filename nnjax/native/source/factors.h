// The factors of a product in training, as 32-bit words, and the innermost loop over them.
//
// A word holds kStep factors that follow one another in the sum. `along` reads a vector of words
// from a row in which the sum runs, and `across` from rows of which each is one term of the sum.
// Past what is `left` of a row, or of the `rows`, the factors are 0.
#pragma once

#include "vectors.h"

namespace nnjax {

struct Wide {
  static constexpr int kStep = 1;

  static NNJAX_INLINE Words along(const float* from, int64_t left) {
    return (Words)load(from, left);
  }

  static NNJAX_INLINE Words across(const float* from, int64_t stride, int64_t rows, int64_t left) {
    return along(from, left);
  }

  static NNJAX_INLINE Floats add(Floats sum, Words b, const void* a) {
    return sum + (Floats)b * load<float>(a);
  }
};

#ifdef __AVX512BF16__
struct Narrow {
  static constexpr int kStep = 2;

  static NNJAX_INLINE Words along(const float* from, int64_t left) {
    const Floats second = left > kLanes ? load(from + kLanes, left - kLanes) : Floats{};
    return (Words)_mm512_cvtne2ps_pbh(second, load(from, left));
  }

  static NNJAX_INLINE Words across(const float* from, int64_t stride, int64_t rows, int64_t left) {
    auto bits = [&](const float* row) {
      return __builtin_convertvector((Halves)_mm512_cvtneps_pbh(load(row, left)), Words);
    };
    return rows > 1 ? bits(from) | bits(from + stride) << 16 : bits(from);
  }

  static NNJAX_INLINE Floats add(Floats sum, Words b, const void* a) {
    return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)(Ints{} + load<int32_t>(a)));
  }
};
#else
struct Narrow : Wide {  // rounded to the nearest bfloat16, and multiplied as floats
  static NNJAX_INLINE Words along(const float* from, int64_t left) {
    const Floats x = load(from, left);
    const Words bits = (Words)x;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : bits;
  }

  static NNJAX_INLINE Words across(const float* from, int64_t stride, int64_t rows, int64_t left) {
    return along(from, left);
  }
};
#endif

// Words in memory, of which the one at (row, n) is at[row * down + n * across].
struct Strided {
  const float* at;
  int64_t down, across;
};

// to[row][column] (+)= the sum over n of a(row, n) * b[n][column], for `Height` rows of a panel.
template <class Factors, int Height>
NNJAX_INLINE void multiply_panel(Strided a, const float* b, int64_t b_stride, int64_t depth,
                                 float* to, int64_t to_stride, bool adds) {
  Floats sums[Height][2] = {};
  _Pragma("GCC unroll 4") for (int64_t n = 0; n < depth; ++n, a.at += a.across, b += b_stride) {
    const Words first = load<Words>(b), second = load<Words>(b + kLanes);
    NNJAX_UNROLL
    for (int row = 0; row < Height; ++row) {
      sums[row][0] = Factors::add(sums[row][0], first, a.at + row * a.down);
      sums[row][1] = Factors::add(sums[row][1], second, a.at + row * a.down);
    }
  }
  NNJAX_UNROLL
  for (int row = 0; row < Height; ++row, to += to_stride) {
    store(to, adds ? load(to) + sums[row][0] : sums[row][0]);
    store(to + kLanes, adds ? load(to + kLanes) + sums[row][1] : sums[row][1]);
  }
}

constexpr int kFewestRows = 4;

// The height of the next strip, such that strips cover a multiple of kFewestRows exactly.
constexpr int strip_height(int64_t left) {
  return left < kRows || left == kRows + 2 ? kFewestRows : kRows;
}

}  // namespace nnjax

// A mask function, run as a short program on 32-bit integers for a whole row of a tile at a time.
#pragma once

#include "vectors.h"

namespace nnjax {

constexpr int kTile = 64, kTileVectors = kTile / kLanes;
constexpr int kLongestMask = 128;  // steps

// In the order of MASK_STEPS in training.py. A truth value is 0 or 1.
enum class Op : int32_t {
  constant, of_query, of_key, add, sub, mul, min, max, bit_and, bit_or, bit_xor, eq, lt, select, end
};

// `a`, `b` and `c` name earlier steps; but for the first three, `a` is a number or an operand's.
struct Step {
  Op op;
  int32_t a, b, c;
};

struct Mask {
  const Step* steps;  // the last gives the result
  int64_t length;
  const int32_t *of_queries, *of_keys;  // [operands, positions], from the tile's first position
  int64_t queries, keys;                // the distances between operands

  // Sets the hidden entries of scores [keys][queries] to minus infinity.
  void hide(float* scores) const {
    Ints values[kLongestMask][kTileVectors];
    for (int key = 0; key < kTile; ++key, scores += kTile) {
      for (int64_t n = 0; n < length; ++n) run(steps[n], key, values, values[n]);
      for (int v = 0; v < kTileVectors; ++v) {
        float* at = scores + v * kLanes;
        store(at, values[length - 1][v] != 0 ? load(at) : all(-INFINITY));
      }
    }
  }

 private:
  NNJAX_INLINE void run(Step s, int key, const Ints (*x)[kTileVectors], Ints* to) const {
    auto each = [&](auto value) {
      NNJAX_UNROLL
      for (int v = 0; v < kTileVectors; ++v) to[v] = (Ints)value(v);
    };
    auto both = [&](auto combine) { each([&](int v) { return combine(x[s.a][v], x[s.b][v]); }); };
    switch (s.op) {  // unsigned arithmetic wraps around, as XLA's does
      case Op::constant: return each([&](int) { return Ints{} + s.a; });
      case Op::of_key: return each([&](int) { return Ints{} + of_keys[s.a * keys + key]; });
      case Op::of_query:
        return each([&](int v) { return load<Ints>(of_queries + s.a * queries + v * kLanes); });
      case Op::add: return both([](Ints a, Ints b) { return (Words)a + (Words)b; });
      case Op::sub: return both([](Ints a, Ints b) { return (Words)a - (Words)b; });
      case Op::mul: return both([](Ints a, Ints b) { return (Words)a * (Words)b; });
      case Op::min: return both([](Ints a, Ints b) { return a < b ? a : b; });
      case Op::max: return both([](Ints a, Ints b) { return a < b ? b : a; });
      case Op::bit_and: return both([](Ints a, Ints b) { return a & b; });
      case Op::bit_or: return both([](Ints a, Ints b) { return a | b; });
      case Op::bit_xor: return both([](Ints a, Ints b) { return a ^ b; });
      case Op::eq: return both([](Ints a, Ints b) { return (a == b) & 1; });
      case Op::lt: return both([](Ints a, Ints b) { return (a < b) & 1; });
      default: return each([&](int v) { return x[s.a][v] != 0 ? x[s.c][v] : x[s.b][v]; });
    }
  }
};

}  // namespace nnjax

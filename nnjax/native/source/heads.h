// Cutting one projection into queries, keys and values, the first two with rotary positions.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace nnjax {

struct Heads {
  int64_t tokens, heads, kv_heads, dim;
  float* qkv;              // [tokens, heads + 2 * kv_heads, dim]
  float *q, *k, *v;        // [tokens, heads or kv_heads, dim]
  const float *cos, *sin;  // [angles, dim / 2], which repeat over the tokens; or null
  int64_t angles;

  // To `join` is the transpose of the cut, and so its backward pass.
  void run(bool joins, int64_t tiles) const {
    constexpr int64_t kBlock = 32;
    const int64_t width = (heads + 2 * kv_heads) * dim;
    for_each(tiles, ceil_div(tokens, kBlock), kBlock * width, [&](int64_t block) {
      for (int64_t token = block * kBlock; token < std::min(tokens, (block + 1) * kBlock);
           ++token) {
        float* whole = qkv + token * width;
        for (float* part : {q, k, v}) {
          const int64_t size = (part == q ? heads : kv_heads) * dim;
          float *own = part + token * size, *from = joins ? own : whole, *to = joins ? whole : own;
          if (cos && part != v)
            rotate(from, size, token % angles, joins ? -1 : 1, to);
          else
            std::memcpy(to, from, size * sizeof(float));
          whole += size;
        }
      }
    });
  }

 private:
  void rotate(const float* from, int64_t size, int64_t angle, float direction, float* to) const {
    const int64_t half = dim / 2;
    for (int64_t n = 0, left = half; left > 0; n += kLanes, left -= kLanes) {
      const Floats c = load(cos + angle * half + n, left);
      const Floats s = load(sin + angle * half + n, left) * direction;
      for (int64_t at = n; at < size; at += 2 * half) {
        const Floats a = load(from + at, left), b = load(from + at + half, left);
        store(to + at, a * c - b * s, left);
        store(to + at + half, b * c + a * s, left);
      }
    }
  }
};

}  // namespace nnjax

// Rotary positions, the write to the cache, and causal attention over its filled part.
#pragma once

#include "activations.h"
#include "threads.h"
#include "vectors.h"

namespace nnjax {

constexpr int kLargestHead = 512;
// Up to this many tokens a row, each is attended as if it came alone. So a step that checks a few
// guessed tokens gives the very bits that decoding them one by one would.
constexpr int kFewTokens = 8;

// Keys or values [rows, capacity, kv_heads, dim], in float32 or as the bits of bfloat16.
struct Stored {
  void* data;
  bool narrow;

  struct Block {
    const float* first;
    int64_t stride;
  };

  uintptr_t address(int64_t at) const { return uintptr_t(data) + at * (narrow ? 2 : 4); }

  void write(int64_t at, const float* from, int64_t count) const {
    if (!narrow) return (void)std::copy_n(from, count, static_cast<float*>(data) + at);
    for (int64_t n = 0; n < count; ++n) {
      const uint32_t bits = load<uint32_t>(from + n);
      const uint32_t nearest = bits + 0x7fff + (bits >> 16 & 1);
      static_cast<uint16_t*>(data)[at + n] = std::isnan(from[n]) ? 0x7fc0 : nearest >> 16;
    }
  }

  // One head of `count` tokens that lie `stride` apart. Narrow ones are widened into `room`.
  Block read(int64_t at, int64_t stride, int64_t count, int64_t dim, float* room) const {
    if (!narrow) return {static_cast<const float*>(data) + at, stride};
    for (int64_t token = 0; token < count; ++token) {
      const uint16_t* from = static_cast<const uint16_t*>(data) + at + token * stride;
      float* to = room + token * dim;
      int64_t n = 0;
      for (; n + kLanes <= dim; n += kLanes) {
        store(to + n, __builtin_convertvector(load<Halves>(from + n), Words) << 16);
      }
      for (; n < dim; ++n) store(to + n, uint32_t{from[n]} << 16);
    }
    return {room, dim};
  }
};

struct Attention {
  static constexpr int kKeys = 64;  // in a block

  int64_t batch, time, heads, kv_heads, dim, capacity;
  int64_t pairs;             // of rotated features, at the start of each head
  bool ring;                 // whether a token's slot is its position modulo the capacity
  const float* qkv;          // [batch, time, heads + 2 * kv_heads, dim]
  const float *cos, *sin;    // [batch, time, pairs] or null
  const int32_t* positions;  // [batch, time]; a token that has no slot is padding
  const int32_t* rows;       // [batch], each one's row in the cache; or null for its own
  Stored keys, values;
  float* out;                // [batch, time, heads, dim]; it holds the queries meanwhile
  float* workspace;
  int64_t window;            // the most keys that a token sees
  float scale, cap;          // of the scores; a soft cap of 0 is none

  static int64_t workspace_bytes(int64_t batch, int64_t time, int64_t heads, int64_t dim,
                                 int64_t capacity) {
    const int64_t tokens = time <= kFewTokens ? batch * time : 0;
    return tokens * ceil_div(capacity, kKeys) * heads * part_size(dim) * sizeof(float);
  }

  void run(int64_t tiles) const {
    if (time > kFewTokens) {
      // In a ring, more tokens at once would overwrite what the first of them sees.
      const int64_t piece = ring ? kKeys : time;
      for (int64_t first = 0; first < time; first += piece) {
        const int64_t count = std::min(piece, time - first), panels = ceil_div(count, kPanel);
        for_each(tiles, batch * count, heads * dim,
                 [&](int64_t n) { prepare(n / count * time + first + n % count); });
        for_each(tiles, batch * heads * panels, kPanel * kKeys * dim, [&](int64_t n) {
          attend_panel(n / panels / heads, n / panels % heads, first + n % panels * kPanel);
        });
      }
      return;
    }
    const int64_t tokens = batch * time;
    for_each(tiles, tokens, heads * dim, [&](int64_t token) { prepare(token); });
    int64_t blocks = 0;
    for (int64_t n = 0; n < tokens; ++n) {
      blocks = std::max(blocks, ceil_div(seen(n), kKeys) - first_seen(n) / kKeys);
    }
    for_each(tiles, tokens * blocks, 2 * kKeys * heads * dim, [&](int64_t n) {
      // A row's tokens follow one another through each block, which is then fetched once.
      const int64_t token = n / (time * blocks) * time + n % time;
      attend_block(token, first_seen(token) / kKeys + n / time % blocks);
    });
    for_each(tiles, tokens * heads, blocks * dim, [&](int64_t n) { join(n / heads, n % heads); });
  }

 private:
  // How many keys a token sees: none if it is padding, which then gets zeros.
  int64_t seen(int64_t token) const {
    const int64_t position = positions[token];
    return position >= 0 && (ring || position < capacity) ? position + 1 : 0;
  }

  int64_t first_seen(int64_t token) const { return std::max<int64_t>(seen(token) - window, 0); }

  Floats capped(Floats scores) const {
    return cap ? cap * activate(Activation::tanh, scores / cap).value : scores;
  }

  int64_t place(int64_t row, int64_t position, int64_t head = 0) const {
    const int64_t token = (rows ? rows[row] : row) * capacity + position % capacity;
    return (token * kv_heads + head / (heads / kv_heads)) * dim;
  }

  void prepare(int64_t token) const {
    const float* from = qkv + token * (heads + 2 * kv_heads) * dim;
    float* queries = out + token * heads * dim;
    if (!seen(token)) return (void)std::fill_n(queries, heads * dim, 0);
    const int64_t at = place(token / time, positions[token]);
    rotate(token, from, queries, heads);
    for (int64_t head = 0; head < kv_heads; ++head) {
      float key[kLargestHead];
      rotate(token, from + (heads + head) * dim, key, 1);
      keys.write(at + head * dim, key, dim);
    }
    values.write(at, from + (heads + kv_heads) * dim, kv_heads * dim);
  }

  void rotate(int64_t token, const float* from, float* to, int64_t count) const {
    if (2 * pairs < dim) std::copy_n(from, count * dim, to);
    for (int64_t n = 0; n < pairs; n += kLanes) {
      const int64_t left = pairs - n;
      Floats c = load(cos + token * pairs + n, left), s = load(sin + token * pairs + n, left);
      for (int64_t at = n; at < count * dim; at += dim) {
        Floats a = load(from + at, left), b = load(from + at + pairs, left);
        store(to + at, a * c - b * s, left);
        store(to + at + pairs, b * c + a * s, left);
      }
    }
  }

  // A token at a time. Each block of keys gives each head a part: its best score, the sum of the
  // exponentials, and their weighted values. `join` then rescales the parts.

  static int64_t part_size(int64_t dim) { return kLanes + ceil_div(dim, kLanes) * kLanes; }

  float* part(int64_t token, int64_t block, int64_t head) const {
    const int64_t own = block - first_seen(token) / kKeys;
    return workspace + ((token * ceil_div(capacity, kKeys) + own) * heads + head) * part_size(dim);
  }

  void attend_block(int64_t token, int64_t block) const {
    const int64_t count = std::min<int64_t>(kKeys, seen(token) - block * kKeys);
    const int64_t share = heads / kv_heads;
    for (int64_t head = 0; count > 0 && head < heads;) {
      with_constant<4>(share - head % share, [&](auto together) {
        attend_heads<together>(token, block, head, count);
        head += together;
      });
    }
  }

  // These heads share their keys and values, which are loaded once for all.
  template <int Heads>
  __attribute__((noinline)) void attend_heads(int64_t token, int64_t block, int64_t head,
                                              int64_t count) const {
    const int64_t stride = kv_heads * dim, at = place(token / time, block * kKeys, head);
    const float* const q = out + (token * heads + head) * dim;
    const int64_t hidden = std::max<int64_t>(first_seen(token) - block * kKeys, 0);
    // Each head in turn fetches a share of the next block, in the order of memory.
    const int64_t share = head / (heads / kv_heads) * kKeys * dim;
    const int64_t next = place(token / time, (block + 1) * kKeys) + share;
    float scores[Heads][kKeys] = {}, room[kKeys * kLargestHead];

    const auto ks = keys.read(at, stride, count, dim, room);
    for (int64_t key = hidden; key < count; ++key) {
      Floats sums[Heads] = {};
      for (int64_t n = 0; n < dim; n += kLanes) {
        prefetch(keys.address(next + key * dim + n));
        const Floats k = load(ks.first + key * ks.stride + n, dim - n);
        NNJAX_UNROLL
        for (int h = 0; h < Heads; ++h) sums[h] += load(q + h * dim + n, dim - n) * k;
      }
      NNJAX_UNROLL
      for (int h = 0; h < Heads; ++h) scores[h][key] = total(sums[h]) * scale;
    }
    for (int h = 0; h < Heads; ++h) {
      float* own = part(token, block, head + h);
      for (int n = 0; cap && n < kKeys; n += kLanes) store(scores[h] + n, capped(load(scores[h] + n)));
      std::fill_n(scores[h], hidden, -INFINITY);
      std::fill(scores[h] + count, scores[h] + kKeys, -INFINITY);
      Floats top = all(-INFINITY), sum = {};
      for (int n = 0; n < kKeys; n += kLanes) top = larger(load(scores[h] + n), top);
      own[0] = largest(top);
      for (int n = 0; n < kKeys; n += kLanes) {
        const Floats weights = exp(load(scores[h] + n) - own[0]);
        store(scores[h] + n, weights);
        sum += weights;
      }
      own[1] = total(sum);
    }
    const auto vs = values.read(at, stride, count, dim, room);
    for (int64_t n = 0; n < dim; n += kLanes) {
      Floats sums[Heads] = {};
      for (int64_t key = hidden; key < count; ++key) {
        prefetch(values.address(next + n * kKeys + key * kLanes));
        const Floats v = load(vs.first + key * vs.stride + n, dim - n);
        NNJAX_UNROLL
        for (int h = 0; h < Heads; ++h) sums[h] += v * scores[h][key];
      }
      NNJAX_UNROLL
      for (int h = 0; h < Heads; ++h) store(part(token, block, head + h) + kLanes + n, sums[h]);
    }
  }

  void join(int64_t token, int64_t head) const {
    const int64_t first = first_seen(token) / kKeys, blocks = ceil_div(seen(token), kKeys);
    float top = -INFINITY, sum = 0;
    for (int64_t n = first; n < blocks; ++n) top = std::max(top, part(token, n, head)[0]);
    for (int64_t n = first; n < blocks; ++n) {
      float* own = part(token, n, head);
      own[0] = exp(all(own[0] - top))[0];
      sum += own[0] * own[1];
    }
    for (int64_t at = 0; blocks && at < dim; at += kLanes) {
      Floats mixed = {};
      for (int64_t n = first; n < blocks; ++n) {
        mixed += load(part(token, n, head) + kLanes + at) * part(token, n, head)[0];
      }
      store(out + (token * heads + head) * dim + at, mixed / sum, dim - at);
    }
  }

  // Many tokens a row. A panel of queries takes a lane each, so the online softmax needs no sum
  // across lanes, and both products have the shape of a linear layer's.

  using Panel = Floats[2];

  // to[r] += the sum over k of x[r * down + k * across] * w[k]
  static void accumulate(Panel* to, int64_t left, const float* x, int64_t down, int64_t across,
                         const Panel* w, int64_t steps) {
    constexpr int kHeight = kRows < 8 ? 4 : 8;
    for (; left > 0; left -= kHeight, to += kHeight, x += left > 0 ? kHeight * down : 0) {
      with_constant<kHeight>(left, [&](auto constant) {
        constexpr int height = constant;
        Floats sums[height][2] = {};
        for (int64_t k = 0; k < steps; ++k) {
          NNJAX_UNROLL
          for (int r = 0; r < height; ++r) {
            sums[r][0] += w[k][0] * x[r * down + k * across];
            sums[r][1] += w[k][1] * x[r * down + k * across];
          }
        }
        NNJAX_UNROLL
        for (int r = 0; r < height; ++r) to[r][0] += sums[r][0], to[r][1] += sums[r][1];
      });
    }
  }

  void attend_panel(int64_t row, int64_t head, int64_t first) const {
    const int64_t count = std::min<int64_t>(kPanel, time - first), stride = kv_heads * dim;
    float* const io = out + ((row * time + first) * heads + head) * dim;
    Panel queries[kLargestHead], mixed[kLargestHead], scores[kKeys];
    float room[kKeys * kLargestHead];
    Panel top = {all(-1e38f), all(-1e38f)}, sum = {};
    Ints firsts[2] = {}, limits[2] = {};
    int64_t earliest = INT32_MAX, longest = 0;
    std::memset(queries, 0, dim * sizeof(Panel));
    std::memset(mixed, 0, dim * sizeof(Panel));
    for (int n = 0; n < count; ++n) {
      const int64_t token = row * time + first + n;
      firsts[n / kLanes][n % kLanes] = first_seen(token);
      limits[n / kLanes][n % kLanes] = seen(token);
      if (seen(token)) earliest = std::min(earliest, first_seen(token));
      longest = std::max(longest, seen(token));
      for (int d = 0; d < dim; ++d) {
        queries[d][n / kLanes][n % kLanes] = io[n * heads * dim + d] * scale;
      }
    }

    for (int64_t start = earliest / kKeys * kKeys; start < longest; start += kKeys) {
      const int64_t block = std::min<int64_t>(kKeys, longest - start), at = place(row, start, head);
      std::memset(scores, 0, sizeof scores);
      const auto k = keys.read(at, stride, block, dim, room);
      accumulate(scores, block, k.first, k.stride, 1, queries, dim);
      for (int half = 0; half < 2; ++half) {
        Floats best = top[half], added = {};
        for (int key = 0; key < block; ++key) {
          Floats& score = scores[key][half];
          const int32_t index = start + key;
          score = (index >= firsts[half]) & (index < limits[half]) ? capped(score) : all(-INFINITY);
          best = larger(score, best);
        }
        for (int key = 0; key < block; ++key) {
          added += scores[key][half] = exp(scores[key][half] - best);
        }
        const Floats shrink = exp(top[half] - best);
        for (int d = 0; d < dim; ++d) mixed[d][half] *= shrink;
        sum[half] = sum[half] * shrink + added;
        top[half] = best;
      }
      const auto v = values.read(at, stride, block, dim, room);
      accumulate(mixed, dim, v.first, 1, v.stride, scores, block);
    }

    for (int n = 0; n < count; ++n) {
      if (!limits[n / kLanes][n % kLanes]) continue;
      const float share = 1 / sum[n / kLanes][n % kLanes];
      for (int d = 0; d < dim; ++d) {
        io[n * heads * dim + d] = mixed[d][n / kLanes][n % kLanes] * share;
      }
    }
  }
};

}  // namespace nnjax

// Long attention and its gradients, a tile of scores at a time, as in pallas_kernels/flash.py.
//
// A tile is [keys][queries], with a lane for each query, so the softmax needs no sum across lanes.
#pragma once

#include "mask.h"
#include "threads.h"
#include "vectors.h"

namespace nnjax {

constexpr int kLargestFlashHead = 256;

struct Flash {
  // The queries and keys are whole tiles, and `dim` is whole panels.
  int64_t batch, heads, kv_heads, queries, keys, dim;
  const float *q, *k, *v;  // [batch, heads or kv_heads, positions, dim]
  const int32_t* walks;    // [batch, tiles of queries, 2 + tiles of keys], as `Walk` reads it
  float scale;
  const Step* steps;  // the mask
  int64_t length, mask_heads, query_operands, key_operands;
  const int32_t* of_queries;  // [batch, mask_heads, query_operands, queries]
  const int32_t* of_keys;     // [batch, key_operands, keys]

  // `out` is like `q`. `log_total` [batch, heads, queries] is in base 2.
  void forward(float* out, float* log_total, int64_t tiles) const {
    const int64_t count = queries / kTile;
    for_each(tiles, batch * heads * count, kTile * kTile * dim,
             [&](int64_t n) { attend(n / count, n % count, out, log_total); });
  }

  // `dk` and `dv` are [batch, heads, keys, dim]: a task sums its own, in a fixed order.
  void backward(const float* dout, const float* log_total, const float* delta, float* dq, float* dk,
                float* dv, int64_t tiles) const {
    for_each(tiles, batch * heads, queries * kTile * dim, [&](int64_t head) {
      float *own_dk = dk + head * keys * dim, *own_dv = dv + head * keys * dim;
      std::fill_n(own_dk, keys * dim, 0);
      std::fill_n(own_dv, keys * dim, 0);
      for (int64_t tile = 0; tile < queries / kTile; ++tile) {
        pull_back(head, tile, dout, log_total, delta, dq, own_dk, own_dv);
      }
    });
  }

 private:
  static constexpr float kLowest = -1e30f, kLog2E = 1.44269504f;
  struct alignas(64) Scores { float at[kTile * kTile]; };
  struct alignas(64) Turned { float at[kLargestFlashHead * kTile]; };  // [dim][queries]

  // to[r][c] (+)= the sum over n of a[r * down + n * across] * b[n][c]
  template <bool Adds>
  __attribute__((noinline)) static void product(float* to, int64_t rows, int64_t columns,
                                                const float* a, int64_t down, int64_t across,
                                                const float* b, int64_t depth) {
    for (int64_t column = 0; column < columns; column += kPanel) {
      for (int64_t row = 0; row < rows; row += kRows) {
        with_constant<kRows>(rows - row, [&](auto constant) {
          constexpr int height = constant;
          float* const corner = to + row * columns + column;
          const float *left = a + row * down, *right = b + column;
          Floats sums[height][2] = {};
          for (int64_t n = 0; n < depth; ++n, left += across, right += columns) {
            const Floats first = load(right), second = load(right + kLanes);
            NNJAX_UNROLL
            for (int r = 0; r < height; ++r) {
              sums[r][0] += first * left[r * down];
              sums[r][1] += second * left[r * down];
            }
          }
          NNJAX_UNROLL
          for (int r = 0; r < 2 * height; ++r) {
            float* at = corner + r / 2 * columns + r % 2 * kLanes;
            store(at, Adds ? load(at) + sums[r / 2][r % 2] : sums[r / 2][r % 2]);
          }
        });
      }
    }
  }

  void turn(const float* rows, float factor, float* turned) const {
    for (int query = 0; query < kTile; ++query) {
      for (int d = 0; d < dim; ++d) turned[d * kTile + query] = rows[query * dim + d] * factor;
    }
  }

  // Calls visit(where the keys start, where their rows start in k and v), with `scores` filled.
  // `head` counts through the batch. The scores are in base 2.
  template <class Visit>
  void walk(int64_t head, int64_t tile, float* scores, Visit visit) const {
    const int64_t row = head / heads, kv_head = head / (heads / kv_heads);
    const int32_t* list = walks + (row * (queries / kTile) + tile) * (2 + keys / kTile);
    const int64_t own = row * mask_heads + head % mask_heads;
    Turned turned;
    turn(q + (head * queries + tile * kTile) * dim, scale * kLog2E, turned.at);
    for (int64_t step = 0; step < list[1]; ++step) {
      const int64_t start = list[2 + step] * int64_t(kTile), at = (kv_head * keys + start) * dim;
      product<false>(scores, kTile, kTile, k + at, dim, 1, turned.at, dim);
      if (step >= list[0]) {
        Mask{steps, length, of_queries + own * query_operands * queries + tile * kTile,
             of_keys + row * key_operands * keys + start, queries, keys}
            .hide(scores);
      }
      visit(start, at);
    }
  }

  void attend(int64_t head, int64_t tile, float* out, float* log_total) const {
    Scores scores;
    Turned mixed;
    Floats peak[kTileVectors], sum[kTileVectors] = {};
    std::fill_n(peak, kTileVectors, all(kLowest));
    std::fill_n(mixed.at, dim * kTile, 0);
    walk(head, tile, scores.at, [&](int64_t, int64_t at) {
      for (int n = 0; n < kTileVectors; ++n) {
        float* const column = scores.at + n * kLanes;
        Floats best = peak[n], added = {};
        for (int key = 0; key < kTile; ++key) best = larger(load(column + key * kTile), best);
        for (int key = 0; key < kTile; ++key) {
          const Floats weights = exp2_of_negative(load(column + key * kTile) - best);
          store(column + key * kTile, weights);
          added += weights;
        }
        const Floats shrink = exp2_of_negative(peak[n] - best);
        for (float* x = mixed.at + n * kLanes; x < mixed.at + dim * kTile; x += kTile) {
          store(x, load(x) * shrink);
        }
        sum[n] = sum[n] * shrink + added;
        peak[n] = best;
      }
      product<true>(mixed.at, dim, kTile, v + at, 1, dim, scores.at, kTile);
    });

    for (int query = 0; query < kTile; ++query) {
      const int64_t place = head * queries + tile * kTile + query;
      const float total = std::max(sum[query / kLanes][query % kLanes], -1 / kLowest);
      const float share = 1 / total;  // with no keys, the output is 0
      for (int d = 0; d < dim; ++d) out[place * dim + d] = mixed.at[d * kTile + query] * share;
      log_total[place] = peak[query / kLanes][query % kLanes] + std::log2(total);
    }
  }

  void pull_back(int64_t head, int64_t tile, const float* dout, const float* log_total,
                 const float* delta, float* dq, float* dk, float* dv) const {
    const int64_t first = head * queries + tile * kTile;
    Scores weights, dscores;
    Turned dout_turned, dq_turned;
    turn(dout + first * dim, 1, dout_turned.at);
    std::fill_n(dq_turned.at, dim * kTile, 0);
    walk(head, tile, weights.at, [&](int64_t start, int64_t at) {
      product<false>(dscores.at, kTile, kTile, v + at, dim, 1, dout_turned.at, dim);
      for (int n = 0; n < kTile * kTile; n += kLanes) {
        const int64_t query = first + n % kTile;
        const Floats weight = exp2_of_negative(load(weights.at + n) - load(log_total + query));
        store(weights.at + n, weight);
        store(dscores.at + n, weight * (load(dscores.at + n) - load(delta + query)) * scale);
      }
      product<true>(dv + start * dim, kTile, dim, weights.at, kTile, 1, dout + first * dim, kTile);
      product<true>(dk + start * dim, kTile, dim, dscores.at, kTile, 1, q + first * dim, kTile);
      product<true>(dq_turned.at, dim, kTile, k + at, 1, dim, dscores.at, kTile);
    });
    for (int query = 0; query < kTile; ++query) {
      for (int d = 0; d < dim; ++d) dq[(first + query) * dim + d] = dq_turned.at[d * kTile + query];
    }
  }
};

}  // namespace nnjax

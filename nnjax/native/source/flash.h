// Attention and its gradients, a tile of scores at a time, as in pallas_kernels/flash.py.
//
// A tile is [keys][queries], with a lane for each query, so the softmax needs no sum across lanes.
// A head's rows are copied into whole tiles as they are needed, with zeros past every edge.
#pragma once

#include <cstdlib>

#include "factors.h"
#include "mask.h"
#include "threads.h"

namespace nnjax {

constexpr int kLargestFlashHead = 256;

struct Flash {
  int64_t batch, heads, kv_heads, queries, keys, dim;
  const float *q, *k, *v;  // [batch, positions, heads or kv_heads, dim]
  const int32_t* walks;    // [batch, tiles of queries, 2 + tiles of keys], as `Walk` reads it
  float scale;
  const Step* steps;  // the mask, whose first operand is the last key that each query may see
  int64_t length, mask_heads, query_operands, key_operands;
  const int32_t* of_queries;  // [batch, mask_heads, query_operands, queries in whole tiles]
  const int32_t* of_keys;     // [batch, key_operands, keys in whole tiles]
  bool by_head = false;       // whether `k`, `v`, `dk` and `dv` are [batch, heads, keys, dim]

  // `out` is like `q`. `log_total` [batch, heads, queries in whole tiles] is in base 2.
  void forward(float* out, float* log_total, int64_t tiles) const {
    if (const Room room(*this, 2 * kv_heads); room.data) {
      return sorted_by_head(room.data, tiles).forward(out, log_total, tiles);
    }
    const int64_t count = ceil_div(queries, kTile);
    for_each(tiles, batch * heads * count, kTile * kTile * dim,
             [&](int64_t n) { attend(n / count, n % count, out, log_total + n * kTile); });
  }

  // `dk` and `dv` are [batch, keys, heads, dim]: a task sums its own, in a fixed order.
  void backward(const float* out, const float* dout, const float* log_total, float* dq, float* dk,
                float* dv, int64_t tiles) const {
    if (const Room room(*this, 2 * kv_heads + 2 * heads); room.data) {
      float* const own_dk = room.data + 2 * kv_heads * head_size();
      float* const own_dv = own_dk + heads * head_size();
      sorted_by_head(room.data, tiles).backward(out, dout, log_total, dq, own_dk, own_dv, tiles);
      reorder(own_dk, dk, heads, false, tiles);
      return reorder(own_dv, dv, heads, false, tiles);
    }
    const int64_t count = ceil_div(queries, kTile);
    for_each(tiles, batch * heads, count * kTile * kTile * dim, [&](int64_t head) {
      for (int64_t key = 0; key < keys; ++key) {
        for (float* x : {dk, dv}) std::fill_n(x + key_rows(head, heads, key).at, dim, 0);
      }
      for (int64_t tile = 0; tile < count; ++tile) {
        pull_back(head, tile, out, dout, log_total + (head * count + tile) * kTile, dq, dk, dv);
      }
    });
  }

 private:
  // Each tile of queries passes over the keys. Where those outgrow the caches, one head's rows lie
  // too far apart to stream, so they are first copied together. The results are the same.
  struct Room {
    static constexpr int64_t kFewestKeys = 2048;
    float* data = nullptr;  // also if there is no memory for it

    Room(const Flash& flash, int64_t heads) {
      if (flash.by_head || flash.heads == 1 || flash.keys < kFewestKeys) return;
      data = static_cast<float*>(std::malloc(heads * flash.head_size() * sizeof(float)));
    }
    Room(const Room&) = delete;
    ~Room() { std::free(data); }
  };

  int64_t head_size() const { return batch * keys * dim; }

  Flash sorted_by_head(float* room, int64_t tiles) const {
    float* const values = room + kv_heads * head_size();
    reorder(k, room, kv_heads, true, tiles);
    reorder(v, values, kv_heads, true, tiles);
    Flash sorted = *this;
    sorted.k = room;
    sorted.v = values;
    sorted.by_head = true;
    return sorted;
  }

  void reorder(const float* from, float* to, int64_t count, bool to_heads, int64_t tiles) const {
    for_each(tiles, batch * keys, count * dim, [&](int64_t n) {
      for (int64_t head = 0; head < count; ++head) {
        const int64_t mixed = (n * count + head) * dim;
        const int64_t sorted = ((n / keys * count + head) * keys + n % keys) * dim;
        std::copy_n(from + (to_heads ? mixed : sorted), dim, to + (to_heads ? sorted : mixed));
      }
    });
  }

  static constexpr float kLowest = -1e30f, kLog2E = 1.44269504f;
  static constexpr int kPanels = kTile / kPanel;

  // Each is [positions][width()], or transposed (`_t`), [width()][positions].
  struct alignas(64) Tiles {
    using Tile = float[kTile * kLargestFlashHead + kPanel];
    float scores[kTile * kTile], dscores[kTile * kTile];
    Tile q, q_t, k, v, dout, dout_t, sums_t, rows;
  };

  // Up to a tile of one head's rows, in an array [batch, positions, heads, dim].
  struct Rows {
    int64_t at, stride, count;
  };

  // For each panel of queries, how many of a tile's keys it may see. The rest are not computed.
  struct Reach {
    int64_t keys[kPanels];
  };

  int64_t width() const { return round_up(dim, kPanel); }

  // `head` counts through the batch.
  Rows rows_of(int64_t head, int64_t heads, int64_t first, int64_t positions) const {
    return {((head / heads * positions + first) * heads + head % heads) * dim, heads * dim,
            std::min<int64_t>(kTile, positions - first)};
  }

  Rows key_rows(int64_t head, int64_t heads, int64_t first) const {
    return rows_of(head, by_head ? 1 : heads, first, keys);
  }

  __attribute__((noinline)) void read(const float* from, Rows rows, float* to) const {
    const int64_t size = dim, padded = width();
    for (int64_t row = 0; row < kTile; ++row, to += padded) {
      for (int64_t d = 0; d < padded; d += kLanes) {
        const bool is_there = row < rows.count && d < size;
        store(to + d, is_there ? load(from + rows.at + row * rows.stride + d, size - d) : Floats{});
      }
    }
  }

  __attribute__((noinline)) void write(const float* from, Rows rows, float* to, bool adds) const {
    const int64_t size = dim, padded = width();
    for (int64_t row = 0; row < rows.count; ++row, from += padded) {
      for (int64_t d = 0; d < size; d += kLanes) {
        float* at = to + rows.at + row * rows.stride + d;
        store(at, adds ? load(at, size - d) + load(from + d) : load(from + d), size - d);
      }
    }
  }

  __attribute__((noinline)) static void transpose_tile(const float* from, int64_t rows,
                                                       int64_t columns, float factor, float* to) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        Words square[kLanes];
        NNJAX_UNROLL
        for (int n = 0; n < kLanes; ++n)
          square[n] = (Words)(load(from + (row + n) * columns + column) * factor);
        transpose(square);
        NNJAX_UNROLL
        for (int n = 0; n < kLanes; ++n) store(to + (column + n) * rows + row, square[n]);
      }
    }
  }

  // One panel of `to`, whose rows lie `stride` apart, as do those of `b`.
  __attribute__((noinline)) static void multiply(Strided a, int64_t rows, const float* b,
                                                 int64_t depth, float* to, int64_t stride,
                                                 bool adds) {
    for (int64_t row = 0, height; row < rows; row += height) {
      height = strip_height(rows - row);
      const Strided strip{a.at + row * a.down, a.down, a.across};
      if (height == kRows)
        multiply_panel<Wide, kRows>(strip, b, stride, depth, to + row * stride, stride, adds);
      else
        multiply_panel<Wide, kFewestRows>(strip, b, stride, depth, to + row * stride, stride, adds);
    }
  }

  // pairs[key][query] = by_key[key] . tile_t[][query]
  void pair_up(const float* by_key, const float* tile_t, const Reach& reach, float* pairs) const {
    for (int n = 0; n < kPanels; ++n) {
      multiply({by_key, width(), 1}, reach.keys[n], tile_t + n * kPanel, dim, pairs + n * kPanel,
               kTile, false);
    }
  }

  // tile_t[][query] += the sum over keys of pairs[key][query] * by_key[key]
  void sum_over_keys(const float* pairs, const float* by_key, const Reach& reach,
                     float* tile_t) const {
    for (int n = 0; n < kPanels; ++n) {
      multiply({by_key, 1, width()}, round_up(dim, kFewestRows), pairs + n * kPanel, reach.keys[n],
               tile_t + n * kPanel, kTile, true);
    }
  }

  // by_key[key] = the sum over queries of pairs[key][query] * by_query[query]
  void sum_over_queries(const float* pairs, const float* by_query, const Reach& reach,
                        float* by_key) const {
    int64_t key = 0;  // the keys up to here are done, and no earlier panel reaches further
    for (int n = 0; n < kPanels; key = reach.keys[n++]) {
      for (int64_t d = 0; d < width(); d += kPanel) {
        multiply({pairs + key * kTile + n * kPanel, kTile, 1}, reach.keys[n] - key,
                 by_query + n * kPanel * width() + d, kTile - n * kPanel,
                 by_key + key * width() + d, width(), false);
      }
    }
  }

  // Calls visit(the first key, the reach), with `k`, `v` and `scores` filled. Scores are in base 2.
  template <class Visit>
  void walk(int64_t head, int64_t tile, Tiles& t, Visit visit) const {
    const int64_t row = head / heads, kv_head = head / (heads / kv_heads);
    const int64_t all_queries = round_up(queries, kTile), all_keys = round_up(keys, kTile);
    const int32_t* list = walks + (row * (all_queries / kTile) + tile) * (2 + all_keys / kTile);
    const int32_t* own = of_queries +
                         (row * mask_heads + head % mask_heads) * query_operands * all_queries +
                         tile * kTile;
    read(q, rows_of(head, heads, tile * kTile, queries), t.q);
    transpose_tile(t.q, kTile, width(), scale * kLog2E, t.q_t);
    std::fill_n(t.sums_t, width() * kTile, 0);

    int64_t last[kPanels];  // made to rise from panel to panel
    for (int n = 0; n < kPanels; ++n) {
      last[n] = std::max<int64_t>(n ? last[n - 1] : -1,
                                  *std::max_element(own + n * kPanel, own + (n + 1) * kPanel));
    }
    for (int64_t step = 0; step < list[1]; ++step) {
      const int64_t start = list[2 + step] * int64_t(kTile);
      Reach reach;
      for (int n = 0; n < kPanels; ++n) {
        reach.keys[n] = round_up(std::clamp<int64_t>(last[n] + 1 - start, 0, kTile), kFewestRows);
      }
      read(k, key_rows(kv_head, kv_heads, start), t.k);
      read(v, key_rows(kv_head, kv_heads, start), t.v);
      pair_up(t.k, t.q_t, reach, t.scores);
      if (step >= list[0]) {
        Mask{steps,       length,  own, of_keys + row * key_operands * all_keys + start,
             all_queries, all_keys}
            .hide(t.scores);
      }
      visit(start, reach);
    }
  }

  void attend(int64_t head, int64_t tile, float* out, float* log_total) const {
    Tiles& t = scratch<Tiles>();
    Floats peak[kTileVectors], sum[kTileVectors] = {};
    std::fill_n(peak, kTileVectors, all(kLowest));
    auto scale_sums = [&, size = dim](int n, Floats factor) {
      float* x = t.sums_t + n * kLanes;
      for (int64_t d = 0; d < size; ++d, x += kTile) store(x, load(x) * factor);
    };
    walk(head, tile, t, [&](int64_t, const Reach& reach) {
      for (int n = 0; n < kTileVectors; ++n) {
        float* const column = t.scores + n * kLanes;
        float* const end = column + reach.keys[n / 2] * kTile;
        Floats best = peak[n], added = {};
        for (float* x = column; x < end; x += 2 * kTile)
          best = larger(larger(load(x), load(x + kTile)), best);
        for (float* x = column; x < end; x += kTile) {
          const Floats weights = exp2_of_negative(load(x) - best);
          store(x, weights);
          added += weights;
        }
        const Floats shrink = exp2_of_negative(peak[n] - best);
        scale_sums(n, shrink);
        sum[n] = sum[n] * shrink + added;
        peak[n] = best;
      }
      sum_over_keys(t.scores, t.v, reach, t.sums_t);
    });

    for (int n = 0; n < kTileVectors; ++n) {
      const Floats total = larger(all(-1 / kLowest), sum[n]);  // with no keys, the output is 0
      scale_sums(n, 1 / total);
      for (int lane = 0; lane < kLanes; ++lane)
        *log_total++ = peak[n][lane] + std::log2(total[lane]);
    }
    transpose_tile(t.sums_t, width(), kTile, 1, t.rows);
    write(t.rows, rows_of(head, heads, tile * kTile, queries), out, false);
  }

  void pull_back(int64_t head, int64_t tile, const float* out, const float* dout,
                 const float* log_total, float* dq, float* dk, float* dv) const {
    Tiles& t = scratch<Tiles>();
    const Rows own = rows_of(head, heads, tile * kTile, queries);
    read(out, own, t.rows);
    read(dout, own, t.dout);
    transpose_tile(t.dout, kTile, width(), 1, t.dout_t);
    // The softmax's gradient needs each query's sum of weight * dweight, which is also out . dout.
    float delta[kTile];
    for (int64_t query = 0, n = 0, size = width(); query < kTile; ++query) {
      Floats sum = {};
      for (; n < (query + 1) * size; n += kLanes) sum += load(t.rows + n) * load(t.dout + n);
      delta[query] = total(sum);
    }

    walk(head, tile, t, [&](int64_t start, const Reach& reach) {
      pair_up(t.v, t.dout_t, reach, t.dscores);
      for (int n = 0; n < kTile; n += kLanes) {
        const Floats shift = load(log_total + n), overlap = load(delta + n), factor = all(scale);
        for (int64_t at = n, end = reach.keys[n / kPanel] * kTile; at < end; at += kTile) {
          const Floats weight = exp2_of_negative(load(t.scores + at) - shift);
          store(t.scores + at, weight);
          store(t.dscores + at, weight * (load(t.dscores + at) - overlap) * factor);
        }
      }
      Rows reached = key_rows(head, heads, start);
      reached.count = std::min(reached.count, reach.keys[kPanels - 1]);
      sum_over_queries(t.scores, t.dout, reach, t.rows);
      write(t.rows, reached, dv, true);
      sum_over_queries(t.dscores, t.q, reach, t.rows);
      write(t.rows, reached, dk, true);
      sum_over_keys(t.dscores, t.k, reach, t.sums_t);
    });
    transpose_tile(t.sums_t, width(), kTile, 1, t.rows);
    write(t.rows, own, dq, false);
  }
};

}  // namespace nnjax

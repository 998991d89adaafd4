// y = activation(a @ b + bias) * gate, where either factor may lie transposed in memory.
//
// The blocking is that of Goto and van de Geijn (2008). A task copies a block of `b` into panels
// that stay in the second-level cache, and passes strips of `a` over them. Each output is summed in
// the same order whichever task has it, so no result depends on the number of threads.
#pragma once

#include "activations.h"
#include "factors.h"
#include "threads.h"

namespace nnjax {

struct Product {
  int64_t rows, columns, depth;
  const float *a, *b;  // [rows, depth] and [depth, columns], or their transposes
  bool a_transposed, b_transposed;
  const float* bias;    // or null
  int64_t bias_stride;  // 0 if all rows have the same
  const float* gate;    // like `y`, or null
  Activation activation;
  float* y;
  float *slope, *ungated;  // for the backward pass, if there is an activation or a gate

  template <class Factors>
  void run(int64_t tiles) const {
    // The smallest tasks that still spend little on copying, in a number that the threads share.
    const int64_t panels = ceil_div(columns, kPanel), bands = ceil_div(rows, kBand);
    int64_t across = ceil_div(columns, kWidth), down = ceil_div(rows, kTallest);
    while (across * down % tiles && across * down < 8 * tiles) {
      const bool is_tall = rows / down > columns / across;
      if (down < bands && (is_tall || across == panels))
        ++down;
      else if (across < panels)
        ++across;
      else
        break;
    }
    for_each(
        tiles, across * down, rows * columns * depth / (across * down * kLanes), [&](int64_t n) {
          auto row = [&](int64_t n) {
            return std::min(rows, round_up(rows * n / down, kFewestRows));
          };
          auto column = [&](int64_t n) { return std::min(columns, panels * n / across * kPanel); };
          multiply<Factors>({row(n / across), row(n / across + 1)},
                            {column(n % across), column(n % across + 1)});
        });
  }

 private:
  static constexpr int64_t kDepth = 256;  // words
  static constexpr int64_t kWidth = 256, kBand = 48, kTallest = 1024;

  struct Range {
    int64_t first, end;
    int64_t size() const { return end - first; }
  };

  struct alignas(64) Packed {
    // A panel has one more row, or all would share a set of the cache.
    float b[kWidth / kPanel][kDepth + 1][kPanel];
    float a[kBand * kDepth];
    float edge[kRows][kPanel];
  };

  template <class Factors>
  void multiply(Range own_rows, Range own_columns) const {
    Packed& packed = scratch<Packed>();
    const int64_t unit = kLanes * Factors::kStep;
    const int64_t stride =
        round_up(ceil_div(depth, ceil_div(depth, kDepth * Factors::kStep)), unit);
    for (int64_t start = 0; start < depth; start += stride) {
      const Range terms{start, std::min(start + stride, depth)};
      const int64_t words = ceil_div(terms.size(), Factors::kStep);
      pack_b<Factors>(terms, own_columns, packed);
      for (int64_t first = own_rows.first; first < own_rows.end; first += kBand) {
        const Range band{first, std::min(first + kBand, own_rows.end)};
        const int64_t end = first + round_up(band.size(), kFewestRows);
        if (a_transposed) pack_band<Factors>(terms, band, packed.a);
        for (int64_t row = first, height; row < end; row += height) {
          height = strip_height(end - row);
          const Range strip{row, std::min(row + height, band.end)};
          if (!a_transposed) pack_strip<Factors>(terms, strip, height, packed.a);
          const float* left = packed.a + (a_transposed ? row - first : 0);
          pass<Factors>(left, height, words, strip, own_columns, start > 0, packed);
          if (terms.end == depth && (bias || gate || slope)) finish(strip, own_columns);
        }
      }
    }
  }

  template <class Factors>
  __attribute__((noinline)) void pack_b(Range terms, Range own, Packed& packed) const {
    const int64_t width = round_up(own.size(), kPanel),
                  words = ceil_div(terms.size(), Factors::kStep);
    auto place = [&](int64_t word, int64_t n) { return &packed.b[n / kPanel][word][n % kPanel]; };
    if (!b_transposed) {
      for (int64_t word = 0, term = terms.first; word < words; ++word, term += Factors::kStep) {
        const float* from = b + term * columns + own.first;
        for (int64_t n = 0; n < width; n += kLanes) {
          prefetch(uintptr_t(from) + sizeof(float) * (8 * columns + n));
          const int64_t left = own.size() - n;
          store(place(word, n),
                left > 0 ? Factors::across(from + n, columns, terms.end - term, left) : Words{});
        }
      }
      return;
    }
    for (int64_t n = 0; n < width; n += kLanes) {
      for (int64_t word = 0; word < words; word += kLanes) {
        const int64_t term = terms.first + word * Factors::kStep;
        Words square[kLanes];
        NNJAX_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {  // a column past the end repeats the last
          const float* from = b + std::min(own.first + n + lane, own.end - 1) * depth + term;
          prefetch(uintptr_t(from) + sizeof(float) * kLanes * depth);
          square[lane] = Factors::along(from, terms.end - term);
        }
        transpose(square);
        NNJAX_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) store(place(word + lane, n), square[lane]);
      }
    }
  }

  // As [height][kDepth], from rows of `a`.
  template <class Factors>
  __attribute__((noinline)) void pack_strip(Range terms, Range strip, int64_t height,
                                            float* to) const {
    for (int64_t row = 0; row < height; ++row) {
      const float* from = a + std::min(strip.first + row, strip.end - 1) * depth + terms.first;
      for (int64_t n = 0; n < terms.size(); n += kLanes * Factors::kStep) {
        prefetch(uintptr_t(from) + sizeof(float) * (kRows * depth + n));
        store(to + row * kDepth + n / Factors::kStep, Factors::along(from + n, terms.size() - n));
      }
    }
  }

  // As [words][kBand], from rows of the transpose.
  template <class Factors>
  __attribute__((noinline)) void pack_band(Range terms, Range band, float* to) const {
    for (int64_t term = terms.first; term < terms.end; term += Factors::kStep, to += kBand) {
      const float* from = a + term * rows + band.first;
      for (int64_t n = 0; n < band.size(); n += kLanes) {
        prefetch(uintptr_t(from) + sizeof(float) * (kBand + n));
        store(to + n, Factors::across(from + n, rows, terms.end - term, band.size() - n));
      }
    }
  }

  // One strip over all the panels. A part of a panel goes through `edge`.
  template <class Factors>
  void pass(const float* left, int64_t height, int64_t words, Range strip, Range own, bool adds,
            Packed& packed) const {
    const auto panel =
        height == kRows
            ? (a_transposed ? one_panel<Factors, kRows, true> : one_panel<Factors, kRows, false>)
        : a_transposed ? one_panel<Factors, kFewestRows, true>
                       : one_panel<Factors, kFewestRows, false>;
    for (int64_t n = 0; n < own.size(); n += kPanel) {
      float* to = y + strip.first * columns + own.first + n;
      const float* right = packed.b[n / kPanel][0];
      const int64_t width = std::min<int64_t>(kPanel, own.size() - n);
      for (int64_t row = 0; row < strip.size(); ++row) {
        __builtin_prefetch(to + row * columns, 1);
        __builtin_prefetch(to + row * columns + width - 1, 1);
      }
      if (width == kPanel && strip.size() == height) {
        panel(left, right, words, to, columns, adds);
        continue;
      }
      panel(left, right, words, packed.edge[0], kPanel, false);
      for (int64_t row = 0; row < strip.size(); ++row, to += columns) {
        for (int64_t c = 0; c < width; c += kLanes) {
          const Floats sum = load(packed.edge[row] + c);
          store(to + c, adds ? load(to + c, width - c) + sum : sum, width - c);
        }
      }
    }
  }

  template <class Factors, int Height, bool InBand>
  static void one_panel(const float* left, const float* right, int64_t words, float* to,
                        int64_t stride, bool adds) {
    const Strided strip = InBand ? Strided{left, 1, kBand} : Strided{left, kDepth, 1};
    multiply_panel<Factors, Height>(strip, right, kPanel, words, to, stride, adds);
  }

  __attribute__((noinline)) void finish(Range strip, Range own) const {
    const Product p = *this;  // which no store can change, so it stays in registers
    for (int64_t row = strip.first; row < strip.end; ++row) {
      for (int64_t column = own.first; column < own.end; column += kLanes) {
        const int64_t at = row * p.columns + column, left = own.end - column;
        Floats value = load(p.y + at, left);
        if (p.bias) value += load(p.bias + row * p.bias_stride + column, left);
        if (p.slope) {
          const Activated activated = activate(p.activation, value);
          store(p.slope + at, activated.slope, left);
          value = activated.value;
        }
        if (p.gate) {
          store(p.ungated + at, value, left);
          value *= load(p.gate + at, left);
        }
        store(p.y + at, value, left);
      }
    }
  }
};

}  // namespace nnjax

// y = activation(x @ weights + bias) * gate, for weights that were packed into panels.
//
// A panel is kPanel outputs' weights, in the order in which they are read. Each output has a lane
// to itself and sums its inputs in order, so no result depends on how the work is divided.
#pragma once

#include <type_traits>

#include "activations.h"
#include "threads.h"
#include "widths.h"

namespace nnjax {

// One group of inputs, encoded, for a block of rows.
template <class Width>
struct alignas(16) Inputs {
  typename Width::Input x[kRows][kGroup];
  float scales[16];
};

struct Linear {
  int64_t rows, inputs, outputs;
  const float* x;          // [rows, inputs]
  const void* weights;     // [panels, groups * kGroup / kStep, kPanel, kStep]
  const uint16_t* scales;  // [panels, groups, kPanel] in bfloat16, for int8
  const float* bias;       // [outputs] or null
  const float* gate;       // [rows, outputs] or null
  Activation activation;
  float* y;
  void* workspace;

  static int64_t workspace_bytes(int64_t rows, int64_t inputs) {
    return ceil_div(rows, kRows) * ceil_div(inputs, kGroup) * sizeof(Inputs<F32>);
  }

  template <class Width>
  void run(int64_t tiles) const {
    constexpr int64_t kBatch = 48;  // blocks, whose inputs stay in cache while the panels pass
    constexpr int64_t kLead = 2048;  // bytes
    const int64_t groups = ceil_div(inputs, kGroup), panels = ceil_div(outputs, kPanel);
    const int64_t blocks = ceil_div(rows, kRows), size = groups * kGroup * kPanel;
    auto first_row = [&](int64_t block) { return rows * block / blocks; };  // of even sizes
    auto* encoded = static_cast<Inputs<Width>*>(workspace);

    for_each(tiles, blocks, kRows * inputs, [&](int64_t block) {
      encode(first_row(block), first_row(block + 1), encoded + block * groups);
    });
    const int64_t batches = ceil_div(blocks, kBatch);
    for_each(tiles, batches * panels, size * std::min(blocks, kBatch), [&](int64_t n) {
      const int64_t panel = n % panels, first = n / panels * kBatch;
      const int64_t count = std::min(kBatch, blocks - first);
      const auto* w = static_cast<const typename Width::Weight*>(weights) + panel * size;
      // One block reads just ahead of itself. Several share the fetching of the next panel.
      const int64_t bytes = size * sizeof *w;
      for (int64_t block = first; block < first + count; ++block) {
        int64_t lead = count == 1 ? kLead : bytes + bytes * (block - first) / count;
        Prefetch ahead{reinterpret_cast<uintptr_t>(w) + lead, count};
        with_constant<kRows>(first_row(block + 1) - first_row(block), [&](auto height) {
          multiply<Width, height>(encoded + block * groups, w, ahead, first_row(block), panel);
        });
      }
    });
  }

 private:
  struct Prefetch {
    uintptr_t address;
    int64_t slowdown;
  };

  template <class Width>
  void encode(int64_t first, int64_t end, Inputs<Width>* to) const {
    for (int64_t start = 0; start < inputs; start += kGroup, ++to) {
      for (int64_t row = first; row < end; ++row) {
        Floats group[kGroup / kLanes] = {};
        for (int64_t n = 0, at = start; n < kGroup / kLanes && at < inputs; ++n, at += kLanes) {
          group[n] = load(x + row * inputs + at, inputs - at);
        }
        to->scales[row - first] = Width::encode(group, to->x[row - first]);
      }
    }
  }

  template <class Width, int Rows>
  __attribute__((noinline)) void multiply(const Inputs<Width>* in, const typename Width::Weight* w,
                                          Prefetch ahead, int64_t row, int64_t panel) const {
    constexpr bool kScaled = std::is_same_v<Width, Int8>;
    constexpr int kVector = kLanes * Width::kStep, kBytes = 2 * kVector * sizeof *w;
    const int64_t groups = ceil_div(inputs, kGroup), stride = ceil_div(kBytes, ahead.slowdown);
    Floats results[Rows][2] = {};

    for (int64_t group = 0; group < groups; ++group, ++in) {
      typename Width::Sum sums[Rows][2] = {};
      for (int k = 0; k < kGroup; k += Width::kStep, w += 2 * kVector, ahead.address += stride) {
        for (int line = 0; line < kBytes; line += 64) prefetch(ahead.address + line);
        NNJAX_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][0] = Width::add(sums[r][0], w, &in->x[r][k]);
          sums[r][1] = Width::add(sums[r][1], w + kVector, &in->x[r][k]);
        }
      }
      NNJAX_UNROLL
      for (int half = 0; half < 2; ++half) {
        Floats scale = {};
        if constexpr (kScaled) {
          auto bits = load<Halves>(scales + (panel * groups + group) * kPanel + half * kLanes);
          scale = (Floats)(__builtin_convertvector(bits, Words) << 16);
        }
        NNJAX_UNROLL
        for (int r = 0; r < Rows; ++r) {
          Floats sum = __builtin_convertvector(sums[r][half], Floats);
          results[r][half] += kScaled ? sum * (scale * in->scales[r]) : sum;
        }
      }
    }
    finish(results, Rows, row, panel);
  }

  __attribute__((noinline)) void finish(const Floats (*results)[2], int count, int64_t row,
                                        int64_t panel) const {
    for (int half = 0; half < 2; ++half) {
      const int64_t column = panel * kPanel + half * kLanes, left = outputs - column;
      if (left <= 0) return;
      const Floats shift = bias ? load(bias + column, left) : Floats{};
      for (int64_t r = 0, at = row * outputs + column; r < count; ++r, at += outputs) {
        Floats value = results[r][half] + shift;
        if (activation != Activation::identity) value = activate(activation, value).value;
        store(y + at, gate ? value * load(gate + at, left) : value, left);
      }
    }
  }
};

}  // namespace nnjax

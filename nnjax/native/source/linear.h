// y = activation(x @ weights + bias) * gate, for weights that were packed into panels.
//
// A panel is kPanel outputs' weights, in the order in which they are read. Each output has a lane
// to itself and sums its inputs in order, so no result depends on how the work is divided.
#pragma once

#include "activations.h"
#include "threads.h"
#include "weight_formats.h"

namespace nnjax {

// One group of inputs, encoded, for a block of rows.
template <class Format>
struct alignas(16) Inputs {
  typename Format::Input x[kRows][Format::kGroup];
  Encoded groups[kRows];
};

struct Linear {
  int64_t rows, inputs, outputs;
  const float* x;          // [rows, inputs]
  const void* weights;     // [panels, padded inputs / (kStep * kPhases), kPanel, kStep]
  const uint16_t* scales;  // [panels, groups, kPanel] in bfloat16, for int8 and int4
  const float* bias;       // [outputs] or null
  const float* gate;       // [rows, outputs] or null
  Activation activation;
  float* y;
  void* workspace;

  static int64_t workspace_bytes(int64_t rows, int64_t inputs) {
    constexpr int64_t kBytes = std::max(sizeof(Inputs<F32>), 2 * sizeof(Inputs<Int4>));
    return ceil_div(rows, kRows) * ceil_div(inputs, kLargestGroup) * kBytes;
  }

  template <class Format>
  void run(int64_t tiles) const {
    constexpr int64_t kBatch = 48;  // blocks, whose inputs stay in cache while the panels pass
    constexpr int64_t kLead = 2048;  // bytes
    const int64_t groups = padded_inputs() / Format::kGroup, panels = ceil_div(outputs, kPanel);
    const int64_t blocks = ceil_div(rows, kRows), size = padded_inputs() * kPanel / Format::kPhases;
    auto first_row = [&](int64_t block) { return rows * block / blocks; };  // of even sizes
    auto* encoded = static_cast<Inputs<Format>*>(workspace);

    for_each(tiles, blocks, kRows * inputs, [&](int64_t block) {
      encode(first_row(block), first_row(block + 1), encoded + block * groups);
    });
    const int64_t batches = ceil_div(blocks, kBatch);
    for_each(tiles, batches * panels, inputs * kPanel * std::min(blocks, kBatch), [&](int64_t n) {
      const int64_t panel = n % panels, first = n / panels * kBatch;
      const int64_t count = std::min(kBatch, blocks - first);
      const auto* w = static_cast<const typename Format::Weight*>(weights) + panel * size;
      // One block reads just ahead of itself. Several share the fetching of the next panel.
      const int64_t bytes = size * sizeof *w;
      for (int64_t block = first; block < first + count; ++block) {
        int64_t lead = count == 1 ? kLead : bytes + bytes * (block - first) / count;
        Prefetch ahead{reinterpret_cast<uintptr_t>(w) + lead, count};
        with_constant<kRows>(first_row(block + 1) - first_row(block), [&](auto height) {
          multiply<Format, height>(encoded + block * groups, w, ahead, first_row(block), panel);
        });
      }
    });
  }

 private:
  int64_t padded_inputs() const { return round_up(inputs, kLargestGroup); }

  struct Prefetch {
    uintptr_t address;
    int64_t slowdown;
  };

  template <class Format>
  void encode(int64_t first, int64_t end, Inputs<Format>* to) const {
    constexpr int kGroup = Format::kGroup;
    for (int64_t start = 0; start < padded_inputs(); start += kGroup, ++to) {
      for (int64_t row = first; row < end; ++row) {
        Floats group[kGroup / kLanes] = {};
        for (int64_t n = 0, at = start; n < kGroup / kLanes && at < inputs; ++n, at += kLanes) {
          group[n] = load(x + row * inputs + at, inputs - at);
        }
        to->groups[row - first] = Format::encode(group, to->x[row - first]);
      }
    }
  }

  template <class Format, int Rows>
  __attribute__((noinline)) void multiply(const Inputs<Format>* in, const typename Format::Weight* w,
                                          Prefetch ahead, int64_t row, int64_t panel) const {
    constexpr int kStep = Format::kStep, kVector = kLanes * kStep, kBytes = 2 * kVector * sizeof *w;
    const int64_t groups = padded_inputs() / Format::kGroup;
    const int64_t stride = ceil_div(kBytes, ahead.slowdown);
    Floats results[Rows][2] = {};

    for (int64_t group = 0; group < groups; ++group, ++in) {
      typename Format::Sum sums[Rows][2];
      NNJAX_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Format::start(in->groups[r]);
      _Pragma("GCC unroll 4")
      for (int k = 0; k < Format::kGroup; k += kStep * Format::kPhases) {
        for (int line = 0; line < kBytes; line += 64) prefetch(ahead.address + line);
        NNJAX_UNROLL
        for (int phase = 0; phase < Format::kPhases; ++phase) {
          const auto left = Format::unpack(w, phase), right = Format::unpack(w + kVector, phase);
          NNJAX_UNROLL
          for (int r = 0; r < Rows; ++r) {
            sums[r][0] = Format::add(sums[r][0], left, &in->x[r][k + phase * kStep]);
            sums[r][1] = Format::add(sums[r][1], right, &in->x[r][k + phase * kStep]);
          }
        }
        w += 2 * kVector;
        ahead.address += stride;
      }
      NNJAX_UNROLL
      for (int half = 0; half < 2; ++half) {
        Floats scale = {};
        if constexpr (Format::kScaled) {
          auto bits = load<Halves>(scales + (panel * groups + group) * kPanel + half * kLanes);
          scale = (Floats)(__builtin_convertvector(bits, Words) << 16);
        }
        NNJAX_UNROLL
        for (int r = 0; r < Rows; ++r) {
          Floats sum = Format::finish(sums[r][half]);
          results[r][half] += Format::kScaled ? sum * (scale * in->groups[r].scale) : sum;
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

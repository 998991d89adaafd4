// Minus the log-probability of each row's label, and its gradient. A label out of range gives NaN.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace nnjax {

struct CrossEntropy {
  int64_t rows, classes;
  const float* logits;    // [rows, classes]
  const int32_t* labels;  // [rows]

  // `softmax` [rows, 2] has each row's largest logit, and the sum of its powers below that.
  void forward(float* loss, float* softmax, int64_t tiles) const {
    for_each(tiles, rows, classes, [&, classes = classes](int64_t row) {
      const float* x = logits + row * classes;
      auto at = [&](int64_t n) {
        const Floats v = load(x + n, classes - n);
        return classes - n < kLanes ? (lane_numbers() < int32_t(classes - n) ? v : all(-INFINITY))
                                    : v;
      };
      Floats peaks = all(-INFINITY), sums = {};
      for (int64_t n = 0; n < classes; n += kLanes) peaks = larger(at(n), peaks);
      const float peak = largest(peaks);
      for (int64_t n = 0; n < classes; n += kLanes) sums += power(at(n) - peak);
      softmax[2 * row] = peak;
      softmax[2 * row + 1] = total(sums);
      loss[row] = has_label(row) ? std::log(total(sums)) - (x[labels[row]] - peak) : NAN;
    });
  }

  // `dlogits` may be the logits' own memory.
  void backward(const float* softmax, const float* dloss, float* dlogits, int64_t tiles) const {
    for_each(tiles, rows, classes, [&, classes = classes](int64_t row) {
      const float slope = has_label(row) ? dloss[row] : 0;
      const float *x = logits + row * classes, peak = softmax[2 * row],
                  share = slope / softmax[2 * row + 1];
      float* dx = dlogits + row * classes;
      for (int64_t n = 0, left = classes; left > 0; n += kLanes, left -= kLanes) {
        store(dx + n, power(load(x + n, left) - peak) * share, left);
      }
      if (has_label(row)) dx[labels[row]] -= slope;
    });
  }

 private:
  bool has_label(int64_t row) const { return labels[row] >= 0 && labels[row] < classes; }
  static NNJAX_INLINE Floats power(Floats x) { return exp2_of_negative(x * 1.44269504f); }
};

}  // namespace nnjax

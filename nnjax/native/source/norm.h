// LayerNorm, or without `center`, RMSNorm.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace nnjax {

struct Norm {
  int64_t rows, width;
  const float* x;      // [rows, width]
  const float* scale;  // [width] or null
  const float* bias;   // [width] or null
  float epsilon;
  bool center;
  float* y;

  void run(int64_t tiles) const {
    for_each(tiles, rows, width, [&](int64_t row) { normalize(x + row * width, y + row * width); });
  }

 private:
  void normalize(const float* from, float* to) const {
    Floats sum = {}, squares = {};
    for (int64_t n = 0; center && n < width; n += kLanes) sum += load(from + n, width - n);
    const float mean = total(sum) / width;
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats v = load(from + n, width - n) - mean;
      if (width - n < kLanes) v = lane_numbers() < int32_t(width - n) ? v : all(0);
      squares += v * v;
    }
    const float factor = 1 / std::sqrt(total(squares) / width + epsilon);
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats v = (load(from + n, width - n) - mean) * factor;
      if (scale) v *= load(scale + n, width - n);
      if (bias) v += load(bias + n, width - n);
      store(to + n, v, width - n);
    }
  }
};

}  // namespace nnjax

// LayerNorm, or without `center`, RMSNorm; and its gradients.
#pragma once

#include "edge.h"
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

  static constexpr int64_t kBlock = 32;  // rows, whose share of the vectors' gradients a task sums

  // With a `residual`, it normalizes the sum, which it also stores.
  void forward(float* y, int64_t tiles, const float* residual = nullptr,
               float* sum = nullptr) const {
    for_each(tiles, ceil_div(rows, kBlock), 2 * kBlock * width, [&](int64_t block) {
      const Norm own = *this;  // which no store can change, so it stays in registers
      for (int64_t row = block * kBlock; row < std::min(rows, (block + 1) * kBlock); ++row) {
        const int64_t at = row * own.width;
        for (int64_t n = at, left = own.width; residual && left > 0; n += kLanes, left -= kLanes) {
          store(sum + n, load(own.x + n, left) + load(residual + n, left), left);
        }
        own.normalize((residual ? sum : x) + at, y + at);
      }
    });
  }

  // `dsum` is added to `dx`, if given. `shares` is [blocks, 2, width], and the gradients of the
  // scale and the bias end up in its first block.
  void backward(const float* dy, const float* dsum, float* dx, float* shares, int64_t tiles) const {
    const int64_t blocks = ceil_div(rows, kBlock);
    for_each(tiles, blocks, 4 * kBlock * width, [&](int64_t block) {
      const Norm own = *this;
      float* share = shares + block * 2 * width;
      std::fill_n(share, 2 * width, 0);
      for (int64_t row = block * kBlock; row < std::min(rows, (block + 1) * kBlock); ++row) {
        const int64_t at = row * width;
        own.pull_back(x + at, dy + at, dsum ? dsum + at : nullptr, dx + at, share);
      }
    });
    for (int64_t block = 1; block < blocks; ++block) {
      for (int64_t n = 0, left = 2 * width; left > 0; n += kLanes, left -= kLanes) {
        store(shares + n, load(shares + n, left) + load(shares + block * 2 * width + n, left),
              left);
      }
    }
  }

 private:
  struct Statistics {
    float mean, factor;
  };

  NNJAX_INLINE Statistics measure(const float* from) const {
    Floats sum = {}, squares = {};
    for (int64_t n = 0; center && n < width; n += kLanes) sum += load(from + n, width - n);
    const float mean = total(sum) / width;
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats v = load(from + n, width - n) - mean;
      if (width - n < kLanes) v = lane_numbers() < int32_t(width - n) ? v : all(0);
      squares += v * v;
    }
    return {mean, 1 / std::sqrt(total(squares) / width + epsilon)};
  }

  NNJAX_INLINE void normalize(const float* from, float* to) const {
    const auto [mean, factor] = measure(from);
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats v = (load(from + n, width - n) - mean) * factor;
      if (scale) v *= load(scale + n, width - n);
      if (bias) v += load(bias + n, width - n);
      store(to + n, v, width - n);
    }
  }

  // With u the normalized row and du its gradient:
  // dx = factor * (du - mean(du) - u * mean(du * u)).
  NNJAX_INLINE void pull_back(const float* from, const float* dy, const float* dsum, float* dx,
                              float* share) const {
    const auto [mean, factor] = measure(from);
    Floats sum = {}, products = {};
    for (int64_t n = 0, left = width; left > 0; n += kLanes, left -= kLanes) {
      const Floats u = (load(from + n, left) - mean) * factor, d = load(dy + n, left);
      const Floats du = scale ? d * load(scale + n, left) : d;
      store(share + n, load(share + n, left) + d * u, left);
      store(share + width + n, load(share + width + n, left) + d, left);
      sum += du;
      products += du * u;
    }
    const float shift = center ? total(sum) / width : 0, overlap = total(products) / width;
    for (int64_t n = 0, left = width; left > 0; n += kLanes, left -= kLanes) {
      const Floats u = (load(from + n, left) - mean) * factor, d = load(dy + n, left);
      const Floats du = scale ? d * load(scale + n, left) : d;
      const Floats result = (du - shift - u * overlap) * factor;
      store(dx + n, dsum ? result + load(dsum + n, left) : result, left);
    }
  }
};

// From a call's operands and settings, for both libraries.
inline Norm checked_norm(const Call& call, Buffer<float> x, Buffer<float> scale,
                         Buffer<float> bias = {}) {
  const int64_t width = axis(x, 1);
  NNJAX_REQUIRE(width > 0);
  NNJAX_REQUIRE(!size(scale) || shaped(scale, {width}));
  NNJAX_REQUIRE(!size(bias) || shaped(bias, {width}));
  const float epsilon = call.setting<float>("epsilon");
  const bool center = call.setting<bool>("center");
  return {size(x) / width, width, x.data, scale.data, bias.data, epsilon, center};
}

}  // namespace nnjax

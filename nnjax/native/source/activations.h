// The functions that may follow a product, each with its derivative.
#pragma once

#include "vectors.h"

namespace nnjax {

// In the order of ACTIVATIONS in loading.py.
enum class Activation { identity, relu, relu_squared, silu, sigmoid, tanh, gelu, gelu_tanh, end };

struct Activated {
  Floats value, slope;
};

NNJAX_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

NNJAX_INLINE Activated activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::relu:
      return {larger(all(0), x), x > 0 ? all(1) : all(0)};
    case Activation::relu_squared:
      return {larger(all(0), x) * larger(all(0), x), 2 * larger(all(0), x)};
    case Activation::silu: {
      const Floats s = sigmoid(x);
      return {x * s, s + x * s * (1 - s)};
    }
    case Activation::sigmoid: {
      const Floats s = sigmoid(x);
      return {s, s * (1 - s)};
    }
    case Activation::tanh: {  // near 0 the subtraction would cancel, and the series is exact
      const Floats y = magnitude(x) < 0.1f ? x + x * x * x * (x * x * (2.0f / 15) - 1.0f / 3)
                                           : 2 * sigmoid(2 * x) - 1;
      return {y, 1 - y * y};
    }
    case Activation::gelu: {  // Abramowitz and Stegun, formula 7.1.26
      Floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x)), series = {};
      NNJAX_UNROLL
      for (float c : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = (series + 0.5f * c) * t;
      }
      const Floats bell = exp2_of_negative(-0.72134752f * x * x), tail = series * bell;
      const Floats below = x < 0 ? tail : 1 - tail;
      return {x * below, below + 0.39894228f * x * bell};
    }
    case Activation::gelu_tanh: {
      const Floats s = sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
      return {x * s, s + x * s * (1 - s) * (1.59576912f + 0.21406444f * x * x)};
    }
    default:
      return {x, all(1)};
  }
}

}  // namespace nnjax

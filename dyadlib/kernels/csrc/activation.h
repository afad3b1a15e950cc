// The activations of the fused block, on whole vectors, to within a few float32 roundings.
#pragma once

#include "simd.h"

namespace dyad::DYAD_ISA {

template <class Mask>
DYAD_INLINE Vec select(Mask mask, Vec if_set, Vec if_clear) {
  using Bits = LanesOf<Vec>::Bits;
  return (Vec)(((Bits)mask & (Bits)if_set) | (~(Bits)mask & (Bits)if_clear));
}

DYAD_INLINE Vec magnitude(Vec x) { return (Vec)((LanesOf<Vec>::Bits)x & 0x7fffffffu); }

template <int N>
DYAD_INLINE Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec sum = splat(highest_first[0]);
  DYAD_UNROLL for (int i = 1; i < N; ++i) sum = multiply_add(sum, x, splat(highest_first[i]));
  return sum;
}

// e^x for x <= 0, as 2^k times a Taylor series. Tiny values become 0: subnormals are slow.
DYAD_INLINE Vec exp_of_negative(Vec x) {
  using Bits = LanesOf<Vec>::Bits;
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves k in the low bits
  const Vec shifted = multiply_add(x, splat(kLog2E), splat(kRounder)), k = shifted - kRounder;
  const Vec rest = multiply_add(k, splat(-kLn2Low), multiply_add(k, splat(-kLn2High), x));
  const Vec series = polynomial(rest, {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1});
  return select(x > -60.0f, (Vec)((Bits)series + ((Bits)shifted << 23)), Vec{});
}

DYAD_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_of_negative(-magnitude(x));
  return select(x < 0.0f, small, splat(1)) / (1.0f + small);
}

// Abramowitz and Stegun's formula 7.1.26 for erf, whose error is below 1.5e-7.
DYAD_INLINE Vec normal_cdf(Vec x) {
  const Vec z = magnitude(x) * 0.70710678f, t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1));
  const Vec series =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  const Vec tail = 0.5f * t * series * exp_of_negative(-z * z);
  return select(x < 0.0f, tail, 1.0f - tail);
}

DYAD_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::relu:
      return select(x < 0.0f, Vec{}, x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return x * sigmoid(1.59576912f * x * multiply_add(x * x, splat(0.044715f), splat(1)));
    default:
      return x * sigmoid(x);
  }
}

// In place, on float32 vectors that lie `pitch` apart, rounded as if they had been stored as T.
template <class T>
void activate_rows(Activation activation, float* ups, const float* gates, Index rows, Index pitch) {
  for (Index i = 0; i < rows * pitch; i += pitch) {
    const Vec value = activate(activation, as_stored<T>(load((gates ? gates : ups) + i)));
    store(ups + i, as_stored<T>(gates ? value * as_stored<T>(load(ups + i)) : value));
  }
}

// hidden = activation(up), or with a gate, activation(gate) * up. `hidden` may be `up`.
template <class T>
void activate_all(Activation activation, const T* up, const T* gate, Index count, T* hidden) {
  for (Index i = 0; i < count; i += kLanes) {
    Vec value = activate(activation, load_first((gate ? gate : up) + i, count - i));
    if (gate) value *= load_first(up + i, count - i);
    store_first(hidden + i, value, count - i);
  }
}

}  // namespace dyad::DYAD_ISA

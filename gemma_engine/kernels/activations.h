// Arithmetic on one row, which several kernels share.
#pragma once

#include <cmath>

#include "vec.h"

namespace gemma {

// x times the normal distribution up to x, within 4e-6. That is sigmoid(z), and the series is fitted to z / x.
GEMMA_INLINE Vec exact_gelu(Vec x) {
  const Vec square = min(Vec::all(36), x * x);
  Vec series = Vec::all(-2.22517491e-6f);
  for (float term : {6.09328209e-5f, 2.50960977e-4f, -0.0729398776f, -1.59565515f})
    series = fma(series, square, Vec::all(term));
  return x / (Vec::all(1) + exp(x * series));
}

// SiLU and GELU are both x * sigmoid(z): tanh GELU has z = 2 sqrt(2 / pi) (x + 0.044715 x^3).
GEMMA_INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::kExactGelu) return exact_gelu(x);
  if (activation == Activation::kRelu) return max(Vec::all(0), x);
  const Vec minus_z = activation == Activation::kGelu
                          ? x * fma(x * x, Vec::all(-0.0713548163f), Vec::all(-1.59576912f))
                          : x * -1.f;
  return (activation == Activation::kSigmoid ? Vec::all(1) : x) / (Vec::all(1) + exp(minus_z));
}

// cap * tanh(x / cap)
GEMMA_INLINE Vec soft_capped(Vec x, float cap) {
  return Vec::all(cap) - Vec::all(2 * cap) / (exp(x * (2 / cap)) + Vec::all(1));
}

inline float dot(const float* a, const float* b, int size) {
  Vec total = Vec::all(0);
  for (int i = 0; i < size; i += Vec::kSize) total = fma(Vec::load(a + i), Vec::load(b + i), total);
  return sum(total);
}

// Writes make(i) at every Vec::kSize floats.
template <class Make>
GEMMA_INLINE void fill(float* out, int size, const Make& make) {
  for (int i = 0; i < size; i += Vec::kSize) make(i).store(out + i);
}

// The gain may be null, and `out` may be `x`.
inline void rms_norm(const float* x, int size, const float* gain, float eps, float* out) {
  const float factor = 1 / std::sqrt(dot(x, x, size) / size + eps);
  if (!gain) return fill(out, size, [=](int i) { return Vec::load(x + i) * factor; });
  fill(out, size, [=](int i) { return Vec::load(x + i) * factor * Vec::load(gain + i); });
}

}  // namespace gemma

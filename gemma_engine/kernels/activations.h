// Arithmetic on one row, which several kernels share.
#pragma once

#include <cmath>

#include "vec.h"

namespace gemma {

// SiLU and GELU are both x * sigmoid(z): tanh GELU has z = 2 sqrt(2 / pi) (x + 0.044715 x^3).
GEMMA_INLINE Vec activate(Vec x, Activation activation) {
  const Vec minus_z = activation == Activation::kGelu
                          ? x * fma(x * x, Vec::all(-0.0713548163f), Vec::all(-1.59576912f))
                          : x * -1.f;
  return (activation == Activation::kSigmoid ? Vec::all(1) : x) / (Vec::all(1) + exp(minus_z));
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

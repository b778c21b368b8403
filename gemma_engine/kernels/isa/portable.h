// Any CPU. Also the yardstick that the other instruction sets are checked against at start-up.
#pragma once

#include <cmath>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 4;
constexpr int kTileRows = 2;
using Floats = float __attribute__((vector_size(16)));

// Rounds twice: a true fused multiply-add in software would be fifty times slower.
GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

GEMMA_INLINE Floats from_half(const uint16_t* from) {
  using Words = int32_t __attribute__((vector_size(16)));
  const Words half = {from[0], from[1], from[2], from[3]};
  const Words magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words subnormal = bit_cast<Words>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words bits = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return half > 0x7fff ? -bit_cast<Floats>(bits) : bit_cast<Floats>(bits);
}

GEMMA_INLINE void to_half(uint16_t* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const float magnitude = std::fabs(values[lane]);
    const uint32_t bits = bit_cast<uint32_t>(magnitude);
    uint32_t half;
    if (magnitude < 0x1p-14f) {
      half = std::lrint(magnitude * 0x1p24f);
    } else if (magnitude < 65520) {
      half = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // to nearest, ties to even
    } else {
      half = std::isnan(magnitude) ? 0x7e00 : 0x7c00;
    }
    to[lane] = half | (std::signbit(values[lane]) ? 0x8000 : 0);
  }
}

template <Precision kPrecision>
struct Plain {
  using Input = QuantisedBlock;

  static void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    int16_t weights[kPanel][kBlock];
    float scales[kPanel];
    for (int output = 0; output < kPanel; ++output) {
      for (int k = 0; k < kBlock; ++k) weights[output][k] = block_value<kPrecision>(block, output, k);
    }
    for (int i = 0; i < kPanel; i += kLanes)
      write(scales + i, from_half(block_scales<kPrecision>(block) + i));
    for (int row = 0; row < rows; ++row) {
      for (int output = 0; output < kPanel; ++output) {
        int32_t dot = 0;
        for (int k = 0; k < kBlock; ++k) dot += weights[output][k] * x[row].values[k];
        sums[row * kPanel + output] += dot * (scales[output] * x[row].scale);
      }
    }
  }
};

using Q8 = Plain<kQ8>;
using Q4 = Plain<kQ4>;

}  // namespace gemma::isa

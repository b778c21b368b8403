// Arm with NEON dot products: Graviton 2, Ampere Altra and later.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 4;
constexpr int kTileRows = 4;
using Floats = float __attribute__((vector_size(16)));

GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GEMMA_INLINE Floats from_half(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
GEMMA_INLINE void to_half(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

template <Precision kPrecision>
struct Dot {
  using Input = QuantisedBlock;

  // Half a block at a time: its weights fill 16 of the 32 registers.
  static GEMMA_INLINE void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    for (int first = 0; first < kPanel; first += 2 * kLanes) {
      int8x16_t weights[2][8];
      Floats scales[2];
      GEMMA_UNROLL
      for (int part = 0; part < 2; ++part) {
        const int output = first + part * kLanes;
        GEMMA_UNROLL
        for (int step = 0; step < 8; ++step) weights[part][step] = load(block + output * 4, step);
        scales[part] = from_half(block_scales<kPrecision>(block) + output);
      }
      for (int row = 0; row < rows; ++row) {
        const int8x16_t low = vld1q_s8(x[row].values), high = vld1q_s8(x[row].values + 16);
        GEMMA_UNROLL
        for (int part = 0; part < 2; ++part) {
          const int32x4_t dots = dot16(dot16(vdupq_n_s32(0), weights[part], low), weights[part] + 4, high);
          float* to = sums + row * kPanel + first + part * kLanes;
          write(to, fma(vcvtq_f32_s32(dots), scales[part] * x[row].scale, read<Floats>(to)));
        }
      }
    }
  }

 private:
  static GEMMA_INLINE int8x16_t load(const uint8_t* outputs, int step) {
    if constexpr (kPrecision == kQ8) return vreinterpretq_s8_u8(vld1q_u8(outputs + step * 64));
    const uint8x16_t bytes = vld1q_u8(outputs + step / 2 * 64);
    const uint8x16_t nibbles = step % 2 ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
    return vsubq_s8(vreinterpretq_s8_u8(nibbles), vdupq_n_s8(8));
  }

  static GEMMA_INLINE int32x4_t dot16(int32x4_t dots, const int8x16_t* weights, int8x16_t x) {
    dots = vdotq_laneq_s32(dots, weights[0], x, 0);
    dots = vdotq_laneq_s32(dots, weights[1], x, 1);
    dots = vdotq_laneq_s32(dots, weights[2], x, 2);
    return vdotq_laneq_s32(dots, weights[3], x, 3);
  }
};

using Q8 = Dot<kQ8>;
using Q4 = Dot<kQ4>;

}  // namespace gemma::isa

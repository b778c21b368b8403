// The vectors of Arm, and the tile for NEON's dot products.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 4, kTileSums = 4, kTileVecs = 1, kDotRows = 4;
using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GEMMA_INLINE Floats from_half(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

GEMMA_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GEMMA_INLINE Words from_bytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }
GEMMA_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}
GEMMA_INLINE Words gather(const int32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

GEMMA_INLINE Words splat(const void* word) { return read<int32_t>(word) - Words{}; }

template <int kCount>
GEMMA_INLINE void add_short_dots(Words (&dots)[kCount], const Words (&pairs)[kCount], Words factors) {
  const int16x8_t both = int16x8_t(factors);
  GEMMA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    dots[i] = vmlal_laneq_s16(dots[i], vmovn_s32(pairs[i]), both, 0);
    dots[i] = vmlal_laneq_s16(dots[i], vshrn_n_s32(pairs[i], 16), both, 1);
  }
}

template <int kRows, int kWidth, class Input, class Load>
GEMMA_INLINE void int8_dots(Words (&dots)[kRows][kWidth], const Input* x, const Load& load) {
  GEMMA_UNROLL
  for (int i = 0; i < kRows * kWidth; ++i) dots[i / kWidth][i % kWidth] = Words{};
  for (int step = 0; step < kInt8Steps; ++step) {
    GEMMA_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const int8x16_t weights = int8x16_t(load(step, i) ^ int32_t(0x80808080));
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        dots[row][i] = vdotq_s32(dots[row][i], weights, int8x16_t(splat(x[row].values + 4 * step)));
    }
  }
}

// One block of kLanes outputs, as signed bytes.
template <class Format>
struct Quarter {
  using Input = OffsetInput<Format>;
  static constexpr int kGroupSteps = Format::kGroup / 4;

  int8x16_t values[kSteps];
  Floats scales[Input::kGroups], minimum;

  GEMMA_INLINE Quarter(Format block, int lane) {
    GEMMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      values[step] = int8x16_t(vsubq_u8(uint8x16_t(block.values(lane, step)), vdupq_n_u8(Format::kOffset)));
    }
    GEMMA_UNROLL
    for (int group = 0; group < Input::kGroups; ++group) scales[group] = block.scale(lane, group);
    if constexpr (Format::kHasMinimums) minimum = block.minimum(lane);
  }

  GEMMA_INLINE void add(int32x4_t dots, int group, const Input& x, float* sums) const {
    Floats sum = fma(vcvtq_f32_s32(dots) * scales[group], x.scale - Floats{}, read<Floats>(sums));
    if constexpr (Format::kHasMinimums) sum = fma(minimum, x.scaled_sum - Floats{}, sum);
    write(sums, sum);
  }

  GEMMA_INLINE void multiply(const Input& x, float* sums) const {
    GEMMA_UNROLL
    for (int group = 0; group < Input::kGroups; ++group) {
      int32x4_t dots = vdupq_n_s32(0);
      GEMMA_UNROLL
      for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; step += 4) {
        const int8x16_t sixteen = vld1q_s8(x.values + 4 * step);
        dots = vdotq_laneq_s32(dots, values[step], sixteen, 0);
        dots = vdotq_laneq_s32(dots, values[step + 1], sixteen, 1);
        dots = vdotq_laneq_s32(dots, values[step + 2], sixteen, 2);
        dots = vdotq_laneq_s32(dots, values[step + 3], sixteen, 3);
      }
      add(dots, group, x, sums);
    }
  }
};

// A quarter of each panel at a time: their weights fill 16 of the 32 registers.
template <class Format>
struct DotTile {
  using Input = OffsetInput<Format>;

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Quarter<Format> first(a, lane), second(b, lane);
      for (int row = 0; row < rows; ++row) {
        first.multiply(x[row], sums + row * kPairSums + lane);
        second.multiply(x[row], sums + row * kPairSums + kPanel + lane);
      }
    }
  }
};

}  // namespace gemma::isa

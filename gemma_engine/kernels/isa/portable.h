// Any CPU. Also the yardstick that the other instruction sets are checked against at start-up.
#pragma once

#include <numeric>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 4, kTileSums = 2, kTileVecs = 1, kDotRows = 2;
using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

// Rounds twice: a true fused multiply-add in software would be fifty times slower.
GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

GEMMA_INLINE Floats from_half(const uint16_t* from) {
  const Words half = {from[0], from[1], from[2], from[3]};
  const Words magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words subnormal = bit_cast<Words>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words bits = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return half > 0x7fff ? -bit_cast<Floats>(bits) : bit_cast<Floats>(bits);
}

GEMMA_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GEMMA_INLINE Words from_bytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }
GEMMA_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  uint8_t bytes[sizeof indices];
  write(bytes, indices);
  for (uint8_t& each : bytes) each = table[each];
  return read<Words>(bytes);
}
GEMMA_INLINE Words gather(const int32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

GEMMA_INLINE Words splat(const void* word) { return read<int32_t>(word) - Words{}; }

template <int kCount>
GEMMA_INLINE void add_short_dots(Words (&dots)[kCount], const Words (&pairs)[kCount], Words factors) {
  using Unsigned = uint32_t __attribute__((vector_size(16)));  // which may wrap
  const auto low = [](Words words) { return Words(Unsigned(words) << 16) >> 16; };
  for (int i = 0; i < kCount; ++i) {
    const Unsigned lows = Unsigned(low(pairs[i]) * low(factors)),
                   highs = Unsigned((pairs[i] >> 16) * (factors >> 16));
    dots[i] = Words(Unsigned(dots[i]) + lows + highs);
  }
}

template <int kRows, int kWidth, class Input, class Load>
void int8_dots(Words (&dots)[kRows][kWidth], const Input* x, const Load& load) {
  for (int i = 0; i < kWidth; ++i) {
    uint8_t weights[kLanes][kInt8Columns];
    for (int step = 0; step < kInt8Steps; ++step) {
      const Words values = load(step, i);
      for (int lane = 0; lane < kLanes; ++lane) write(weights[lane] + 4 * step, values[lane]);
    }
    for (int row = 0; row < kRows; ++row) {
      for (int lane = 0; lane < kLanes; ++lane)
        dots[row][i][lane] =
            std::inner_product(weights[lane], std::end(weights[lane]), x[row].values, x[row].start);
    }
  }
}

template <class Format>
struct Tile {
  using Input = OffsetInput<Format>;

  void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    for (int lane = 0; lane < kPairSums; lane += kLanes)
      outputs(lane < kPanel ? a : b, lane % kPanel, x, rows, sums + lane);
  }

 private:
  static void outputs(Format block, int lane, const Input* x, int rows, float* sums) {
    uint8_t weights[kLanes][kBlock];
    for (int step = 0; step < kSteps; ++step) {
      const Words values = block.values(lane, step);
      for (int output = 0; output < kLanes; ++output) write(weights[output] + 4 * step, values[output]);
    }
    for (int group = 0; group < Input::kGroups; ++group) {
      const Floats scales = block.scale(lane, group);
      Floats minimums = {};
      if constexpr (Format::kHasMinimums) minimums = block.minimum(lane);
      for (int row = 0; row < rows; ++row) {
        for (int output = 0; output < kLanes; ++output) {
          int32_t dot = x[row].starts[group];
          for (int k = group * Format::kGroup; k < (group + 1) * Format::kGroup; ++k) {
            dot += weights[output][k] * x[row].values[k];
          }
          float& sum = sums[row * kPairSums + output];
          sum += dot * scales[output] * x[row].scale;
          if constexpr (Format::kHasMinimums) sum += minimums[output] * x[row].scaled_sum;
        }
      }
    }
  }
};

}  // namespace gemma::isa

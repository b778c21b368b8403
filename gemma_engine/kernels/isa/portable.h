// Any CPU. Also the yardstick that the other instruction sets are checked against at start-up.
#pragma once

#include <cmath>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 4, kTileSums = 2, kTileVecs = 1;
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

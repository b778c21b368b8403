// The int8 precision, which scales kInt8Columns columns at once, so that integer sums run long.
//
// Weights and activations are both turned by the same Hadamard matrix first. That leaves their dots as they
// were, and spreads an outlier over all the columns, so that one scale serves them as well as four would.
//
// CPUs without VNNI multiply pairs of bytes into 16 bits, and are twice as fast if they can go on adding in
// 16 bits. So both sides are scaled to let them. A "run" is what one 16-bit lane meets in a block: the first
// two, or the last two, of every four columns. Its dot is at most the product of the two runs' lengths.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "common.h"

namespace gemma {

constexpr int kInt8Blocks = kInt8Columns / kBlock, kInt8Steps = kInt8Columns / 4;
constexpr int kInt8Scales = kInt8Columns * kPanel;  // where they are in a panel's bytes

// Rounding lengthens a run by 2 at most. The weights' limit is applied when they are packed.
constexpr int kLongestInputRun = 168, kLongestWeightRun = 190;
static_assert((kLongestInputRun + 2) * (kLongestWeightRun + 2) < 1 << 15);

// Rudin and Shapiro's signs. Without them, what all the columns have in common would become an outlier.
constexpr auto kInt8Signs = [] {
  std::array<float, kInt8Columns> signs{};
  for (int k = 0; k < kInt8Columns; ++k) signs[k] = __builtin_parity(k & k >> 1) ? -1 : 1;
  return signs;
}();

struct alignas(64) Int8Input {
  int8_t values[kInt8Columns];
  float scale;
  // Less what the weights' offset of 128 will add: to the whole dot, and to each run's, modulo 2^16.
  int32_t start;
  int16_t run_starts[kInt8Blocks][2];

  explicit Int8Input(const float* x) {
    float turned[kInt8Columns];
    turn(x, turned);
    scale = scale_of(turned);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    int16_t rounded[kInt8Columns];
    for (int k = 0; k < kInt8Columns; ++k) rounded[k] = bit_cast<uint32_t>(turned[k] * inverse + kRounder);
    for (int k = 0; k < kInt8Columns; ++k) values[k] = rounded[k];

    start = 0;
    for (int block = 0; block < kInt8Blocks; ++block) {
      using Four = uint16_t __attribute__((vector_size(8)));
      Four sums = {};
      for (int step = 0; step < kSteps; ++step) sums += read<Four>(rounded + block * kBlock + 4 * step);
      for (int run = 0; run < 2; ++run) {
        const int32_t excess = 128 * int16_t(sums[2 * run] + sums[2 * run + 1]);
        run_starts[block][run] = -excess;
        start -= excess;
      }
    }
  }

 private:
  static GEMMA_INLINE void butterflies(const float* __restrict from, float* __restrict to) {
    _Pragma("GCC unroll 1")  // or the compiler would unroll these loops in place of vectorising them
    for (int i = 0; i < kInt8Columns / 2; ++i) {
      to[i] = from[2 * i] + from[2 * i + 1];
      to[kInt8Columns / 2 + i] = from[2 * i] - from[2 * i + 1];
    }
  }

  static GEMMA_INLINE void turn(const float* x, float* turned) {
    float other[kInt8Columns];
    for (int k = 0; k < kInt8Columns; ++k) other[k] = x[k] * kInt8Signs[k];
    butterflies(other, turned);
    for (int width = 2; width < kInt8Columns; width *= 4) {
      butterflies(turned, other);
      butterflies(other, turned);
    }
  }

  // A pair's sum must fit in a byte too, or its product with two weights of 255 would saturate.
  static GEMMA_INLINE float scale_of(const float* x) {
    // Compared as integers, NaN is the largest, and so reaches the result through the scale.
    const auto magnitude = [](float value) { return bit_cast<int32_t>(value) & 0x7fffffff; };
    int32_t peak = 0, longest = 0;
    _Pragma("GCC unroll 1")
    for (int k = 0; k < kInt8Columns; k += 2) {
      const int32_t larger = std::max(magnitude(x[k]), magnitude(x[k + 1]));
      peak = std::max(peak, std::max(larger, magnitude(x[k] + x[k + 1])));
    }
    for (int block = 0; block < kInt8Blocks; ++block) {
      using Four = float __attribute__((vector_size(16)));
      Four squares = {};
      for (int step = 0; step < kSteps; ++step) {
        const Four four = read<Four>(x + block * kBlock + 4 * step);
        squares += four * four;
      }
      longest = std::max({longest, magnitude(squares[0] + squares[1]), magnitude(squares[2] + squares[3])});
    }
    return std::max(bit_cast<float>(peak) / 127, std::sqrt(bit_cast<float>(longest)) / kLongestInputRun);
  }
};

}  // namespace gemma

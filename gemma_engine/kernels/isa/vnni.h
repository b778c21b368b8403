// The tile for AVX-512 with VNNI. A block of both panels stays in 16 registers while the rows go by.
#pragma once

#include "zmm.h"

namespace gemma::isa {

// Four unsigned bytes times four signed ones, in each lane.
GEMMA_INLINE void add_dots(Words& dots, Words weights, Words x) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(weights), "v"(x));
#else  // under emulation
  dots = Words(_mm512_dpbusd_epi32(__m512i(dots), __m512i(weights), __m512i(x)));
#endif
}

template <int kCount>
GEMMA_INLINE void add_short_dots(Words (&dots)[kCount], const Words (&pairs)[kCount], Words factors) {
  GEMMA_UNROLL
  for (int i = 0; i < kCount; ++i) {
#ifdef __AVX512VNNI__
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(dots[i]) : "v"(pairs[i]), "v"(factors));
#else  // under emulation
    dots[i] += Words(_mm512_madd_epi16(__m512i(pairs[i]), __m512i(factors)));
#endif
  }
}

template <int kRows, int kWidth, class Input, class Load>
GEMMA_INLINE void int8_dots(Words (&dots)[kRows][kWidth], const Input* x, const Load& load) {
  GEMMA_UNROLL
  for (int i = 0; i < kRows * kWidth; ++i) dots[i / kWidth][i % kWidth] = splat(&x[i / kWidth].start);
  GEMMA_UNROLL
  for (int step = 0; step < kInt8Steps; ++step) {
    Words weights[kWidth];
    GEMMA_UNROLL
    for (int i = 0; i < kWidth; ++i) weights[i] = load(step, i);
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Words four = splat(x[row].values + 4 * step);
      GEMMA_UNROLL
      for (int i = 0; i < kWidth; ++i) add_dots(dots[row][i], weights[i], four);
    }
  }
}

// A dot that starts from kRounder's bits ends as the bits of the float kRounder + dot. One fused multiply-add
// then takes kRounder off and scales the rest, which saves a conversion in every eleven instructions.
template <class Format>
class VnniTile {
 public:
  using Input = OffsetInput<Format, kRounderBits>;

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    const Weights weights[] = {unpack(a), unpack(b)};
    for (; rows >= kMost; rows -= kMost, x += kMost, sums += kMost * kPairSums) tile<kMost>(weights, x, sums);
    for (; rows > 0; --rows, ++x, sums += kPairSums) tile<1>(weights, x, sums);
  }

 private:
  static constexpr int kGroups = Input::kGroups, kGroupSteps = Format::kGroup / 4;
  static constexpr int kMost = kGroups > 1 ? 1 : 4;  // rows whose dots fit beside the weights
  static constexpr int kInputsAhead = 512;  // bytes: a long run's inputs come from the second-level cache

  struct Weights {
    Words values[kSteps];
    Floats scales[kGroups], excesses[kGroups], minimum;
  };

  static GEMMA_INLINE Weights unpack(Format block) {
    Weights weights;
    GEMMA_UNROLL
    for (int step = 0; step < kSteps; ++step) weights.values[step] = block.values(0, step);
    GEMMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      weights.scales[group] = block.scale(0, group);
      weights.excesses[group] = weights.scales[group] * -kRounder;  // exact: a scale has 19 bits at most
    }
    if constexpr (Format::kHasMinimums) weights.minimum = block.minimum(0);
    return weights;
  }

  template <int kRows>
  static GEMMA_INLINE void tile(const Weights* weights, const Input* x, float* sums) {
    prefetch<kRows * sizeof(Input)>(x, kInputsAhead);
    Floats totals[kRows][2];
    GEMMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Words dots[kRows][2];
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        dots[row][0] = dots[row][1] = Format::kOffset ? splat(x[row].starts + group) : kRounderBits - Words{};
      }
      GEMMA_UNROLL
      for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Words four = splat(x[row].values + 4 * step);
          add_dots(dots[row][0], weights[0].values[step], four);
          add_dots(dots[row][1], weights[1].values[step], four);
        }
      }
      GEMMA_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const Weights& own = weights[i % 2];
        Floats& total = totals[i / 2][i % 2];
        if (group == 0) total = read<Floats>(sums + i * kPanel);
        total = fma(fma(Floats(dots[i / 2][i % 2]), own.scales[group], own.excesses[group]),
                    x[i / 2].scale - Floats{}, total);
        if constexpr (Format::kHasMinimums) total = fma(own.minimum, x[i / 2].scaled_sum - Floats{}, total);
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) write(sums + i * kPanel, totals[i / 2][i % 2]);
  }
};

}  // namespace gemma::isa

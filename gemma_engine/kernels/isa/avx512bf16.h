// x86-64 with AVX-512, VNNI and bf16 dots, but no AMX: Zen 4 and later, and Cooper Lake.
#pragma once

#include "avx512.h"

#define GEMMA_HAS_BF16_DOTS

namespace gemma::isa {

// In each lane, the product of the second of two pairs of bf16, and then that of the first.
GEMMA_INLINE void add_bf16_dots(Floats& sums, Words weights, Words x) {
#ifdef __AVX512BF16__
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
#else
  sums = emulated_dpbf16_ps(sums, __m512i(weights), __m512i(x));
#endif
}

class Bf16DotTile {
 public:
  using Input = Bf16Input;
  static constexpr int kMostPanels = 4, kMostBlocks = 4;  // which fill half the first-level cache

  template <int kPanels>
  GEMMA_INLINE void accumulate(const Blocks<kPanels>& blocks, InputRows<Input> x, float* sums) const {
    for_row_tiles<kTileSums / kMostPanels>(x.rows, [&](auto rows, int first) GEMMA_INLINE_LAMBDA {
      (first == 0 ? tile<rows, kPanels, true> : tile<rows, kPanels, false>)(blocks, x, first, sums);
    });
  }

 private:
  // Prefetches are spread through the first tile's work, since a burst of them stalls it.
  template <int kRows, int kPanels, bool kPrefetches>
  static __attribute__((noinline)) void tile(const Blocks<kPanels>& blocks, InputRows<Input> x, int first,
                                             float* sums) {
    const auto at = [&](int i) { return sums + sum_offset(i % kPanels, first + i / kPanels); };
    Floats totals[kRows * kPanels];
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) totals[i] = read<Floats>(at(i));
    for (int block = 0; block < blocks.count; ++block) {
      const Input* inputs = &x.at(block, first);
      _Pragma("GCC unroll 2")
      for (int pair = 0; pair < kBlock / 2; ++pair) {
        Words weights[kPanels];
        GEMMA_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          const uint8_t* line = blocks.at[panel] + block * kBf16 + pair * 64;
          if (kPrefetches) prefetch<64, kSecondLevel>(line, blocks.ahead);
          weights[panel] = read<Words>(line);
        }
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Words two = splat(inputs[row].values + 2 * pair);
          GEMMA_UNROLL
          for (int panel = 0; panel < kPanels; ++panel)
            add_bf16_dots(totals[row * kPanels + panel], weights[panel], two);
        }
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) write(at(i), totals[i]);
  }
};

}  // namespace gemma::isa

// Products with bf16 weights, on any CPU.
#pragma once

#include "vec.h"

namespace gemma {

// In float32, a column at a time. Of each pair the second goes first, as in the bf16 dot instruction. So with
// rounded activations, whose products are exact, this gives that instruction's bits.
template <bool kRounds>
class WideningTile {
 public:
  struct alignas(64) Input {
    float values[kBlock];

    explicit Input(const float* x) {
      for (int k = 0; k < kBlock; ++k)
        values[k] = kRounds ? bit_cast<float>(uint32_t{to_bf16(x[k ^ 1])} << 16) : x[k ^ 1];
    }
  };

  static constexpr int kMostPanels = std::max(2, isa::kTileVecs);

  // Whose widened weights fill half the first-level cache. The sums are loaded and stored once for all of
  // them.
  static constexpr int kMostBlocks = 3;

  template <int kPanels>
  GEMMA_INLINE void accumulate(const Blocks<kPanels>& blocks, InputRows<Input> x, float* sums) const {
    // Prefetches are spread through the work, since a burst of them stalls it.
    const auto stored = [&](int k, int panel) GEMMA_INLINE_LAMBDA {
      if (k % 2 == 0) prefetch<64, kSecondLevel>(blocks.at[panel] + k / 2 * 64, blocks.ahead);
      return Vec::load_bf16(blocks.at[panel] + k / 2 * 64, 1 - k % 2);
    };
    constexpr int kWide = std::min(kPanels, isa::kTileVecs), kNarrow = std::min(2, kWide);
    if (x.rows < kRows<kWide> / 2) return multiply<kPanels, kWide, 2>(stored, 1, x, sums);
    if (x.rows <= 2 * kRows<kNarrow>) return multiply<kPanels, kNarrow, 2>(stored, 1, x, sums);
    static_assert(2 * kRows<kNarrow> <= kFewRows);
    Vec widened[kMostBlocks * kBlock][kPanels];
    for (int k = 0; k < blocks.count * kBlock; k += 2) {
      GEMMA_UNROLL
      for (int i = 0; i < 2 * kPanels; ++i) widened[k + i % 2][i / 2] = stored(k + i % 2, i / 2);
    }
    multiply<kPanels, kWide, 1>([&](int k, int panel) { return widened[k][panel]; }, blocks.count, x, sums);
  }

 private:
  template <int kVecs>
  static constexpr int kRows = std::min(8, isa::kTileSums / kVecs);

  template <int kPanels, int kVecs, int kColumns, class Column>
  static GEMMA_INLINE void multiply(const Column& column, int blocks, InputRows<Input> x, float* sums) {
    for (int panel = 0; panel < kPanels; panel += kVecs) {
      for_row_tiles<kRows<kVecs> >(x.rows, [&](auto count, int first) GEMMA_INLINE_LAMBDA {
        const auto at = [&](int row, int vec) { return sums + sum_offset(panel + vec, first + row); };
        FloatTile<count, kVecs> tile;
        tile.load(at);
        for (int block = 0; block < blocks; ++block) {
          const float* factors = x.at(block, first).values;
          if (kColumns == 1) prefetch<count * sizeof(Input)>(factors, count * sizeof(Input));
          _Pragma("GCC unroll 1")  // in a longer body, GCC mixes up the columns' work and spills sums
          for (int k = 0; k < kBlock; k += kColumns) {
            GEMMA_UNROLL
            for (int i = 0; i < kColumns; ++i) {
              tile.add([&](int vec) { return column(block * kBlock + k + i, panel + vec); }, factors + k + i,
                       kBlock);
            }
          }
        }
        tile.store(at);
      });
    }
  }
};

#ifdef GEMMA_HAS_BF16_DOTS
using isa::Bf16DotTile;
#else
using Bf16DotTile = WideningTile<true>;
#endif

}  // namespace gemma

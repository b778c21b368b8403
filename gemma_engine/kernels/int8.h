// Products with int8 weights, on any CPU.
#pragma once

#include "isa/int8.h"
#include "vec.h"

namespace gemma {

class Int8VectorTile {
 public:
  using Input = Int8Input;
  static constexpr int kMostPanels = 4, kMostBlocks = 1;

  template <int kPanels>
  GEMMA_INLINE void accumulate(const Blocks<kPanels>& blocks, InputRows<Input> x, float* sums) const {
    constexpr int kVecs = std::min(kPanels, isa::kTileVecs);
    for (int panel = 0; panel < kPanels; panel += kVecs) {
      for_row_tiles<isa::kDotRows>(x.rows, [&](auto rows, int first) GEMMA_INLINE_LAMBDA {
        (first == 0 ? tile<rows, kVecs, true> : tile<rows, kVecs, false>)(blocks.at + panel, blocks.ahead,
                                                                          &x.at(0, first),
                                                                          sums + sum_offset(panel, first));
      });
    }
  }

 private:
  // Prefetches are spread through the first tile's work, since a burst of them stalls it.
  template <int kRows, int kVecs, bool kPrefetches>
  static __attribute__((noinline)) void tile(const uint8_t* const* panels, int64_t ahead, const Input* x,
                                             float* sums) {
    constexpr int kWidth = kVecs * Vec::kParts;
    isa::Words dots[kRows][kWidth];
    isa::int8_dots(dots, x, [&](int step, int i) GEMMA_INLINE_LAMBDA {
      const uint8_t* line = panels[i / Vec::kParts] + step * 64;
      if (kPrefetches && i % Vec::kParts == 0) prefetch<64, kSecondLevel>(line, ahead);
      return read<isa::Words>(line + i % Vec::kParts * sizeof(isa::Words));
    });
    GEMMA_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      if (kPrefetches) prefetch<64, kSecondLevel>(panels[vec] + kInt8Scales, ahead);
      const Vec scales = Vec::load(reinterpret_cast<const float*>(panels[vec] + kInt8Scales));
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        float* to = sums + sum_offset(vec, row);
        const Vec scaled = Vec::of_integers(dots[row] + vec * Vec::kParts) * scales;
        fma(scaled, Vec::all(x[row].scale), Vec::load(to)).store(to);
      }
    }
  }
};

#ifdef GEMMA_HAS_INT8_MATRICES
using Int8Tile = isa::Int8MatrixTile<Int8VectorTile>;
#else
using Int8Tile = Int8VectorTile;
#endif

}  // namespace gemma

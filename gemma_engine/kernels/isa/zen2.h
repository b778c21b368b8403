// AVX2 on Zen 1 and 2, which have three vector adders but only one integer multiplier.
#pragma once

#include "ymm.h"

namespace gemma::isa {

// For weights of eight bits, in half as many multiplications as FlipTile has. They are widened to 16 bits:
// bytes 0 and 2 of every four are the "even" pair, and 1 and 3 the "odd".
template <class Format>
class ShortTile {
 public:
  struct Input {
    int16_t even[2 * kSteps], odd[2 * kSteps];
    float scale;
    int32_t direct_start, winograd_start;  // minus what each method would add to every dot

    explicit Input(const QuantisedBlock& block) : scale(block.scale), direct_start(-128 * block.sum()) {
      const __m256i bytes = read<__m256i>(block.values);
      const __m256i evens = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8),
                    odds = _mm256_srai_epi16(bytes, 8);
      write(even, evens);
      write(odd, odds);
      int32_t products[kSteps];
      write(products, _mm256_madd_epi16(evens, odds));
      winograd_start = direct_start;
      for (int32_t product : products) winograd_start -= product;
    }
  };

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    panel(a, x, rows, sums);
    panel(b, x, rows, sums + kPanel);
  }

 private:
  using Shorts = uint16_t __attribute__((vector_size(sizeof(Words))));

  static GEMMA_INLINE void panel(Format block, const Input* x, int rows, float* sums) {
    if (rows == 1) return direct<1>(block, x, sums);
    if (rows == 2) return direct<2>(block, x, sums);
    if (rows == 3) return direct<3>(block, x, sums);
    if (rows == 4) return direct<4>(block, x, sums);
    many(block, x, rows, sums);
  }

  // One copy for all panels, since four would overflow the cache of decoded instructions.
  static __attribute__((noinline)) void many(Format block, const Input* x, int rows, float* sums) {
    Widened weights;
    unpack(block, weights);
    for (; rows >= 3; rows -= 3, x += 3, sums += 3 * kPairSums) winograd<3>(weights, x, sums);
    if (rows == 2) winograd<2>(weights, x, sums);
    if (rows == 1) winograd<1>(weights, x, sums);
  }

  static GEMMA_INLINE void load(Format block, int part, int step, Words& even, Words& odd) {
    const Shorts bytes = Shorts(block.values(part * kLanes, step));
    even = Words(bytes & 255);
    odd = Words(bytes >> 8);
  }

  static GEMMA_INLINE void finish(Words dots, Floats weight_scales, const Input& x, float* sums) {
    write(sums, add_scaled(read<Floats>(sums), dots, weight_scales, x.scale));
  }

  template <int kRows>
  static GEMMA_INLINE void direct(Format block, const Input* x, float* sums) {
    GEMMA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Words dots[kRows];
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) dots[row] = splat(&x[row].direct_start);
      GEMMA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Words even, odd;
        load(block, part, step, even, odd);
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          add32(dots[row], multiply_shorts(even, splat(x[row].even + 2 * step)) +
                               multiply_shorts(odd, splat(x[row].odd + 2 * step)));
        }
      }
      const Floats scales = block.scale(part * kLanes, 0);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        finish(dots[row], scales, x[row], sums + row * kPairSums + part * kLanes);
    }
  }

  struct Widened {
    Words even[kSteps][kParts], odd[kSteps][kParts], self_products[kParts];
    Floats scales[kParts];
  };

  static GEMMA_INLINE void unpack(Format block, Widened& weights) {
    GEMMA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Words products = {};
      GEMMA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Words &even = weights.even[step][part], &odd = weights.odd[step][part];
        load(block, part, step, even, odd);
        add32(products, multiply_shorts(even, odd));
      }
      weights.self_products[part] = products;
      weights.scales[part] = block.scale(part * kLanes, 0);
    }
    in_memory(weights);
  }

  // Winograd's inner product: w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1, where the last two terms
  // are known in advance. It trades half the multiplications for additions.
  template <int kRows>
  static GEMMA_INLINE void winograd(const Widened& weights, const Input* x, float* sums) {
    Words dots[kRows * kParts];
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      dots[i] = splat(&x[i / kParts].winograd_start) - weights.self_products[i % kParts];
    }
    GEMMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Shorts even[kParts], odd[kParts];
      GEMMA_UNROLL
      for (int part = 0; part < kParts; ++part) {
        even[part] = Shorts(fetch(weights.even[step][part]));
        odd[part] = Shorts(fetch(weights.odd[step][part]));
      }
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Shorts x_even = Shorts(splat(x[row].even + 2 * step)),
                     x_odd = Shorts(splat(x[row].odd + 2 * step));
        GEMMA_UNROLL
        for (int part = 0; part < kParts; ++part) {
          add32(dots[row * kParts + part],
                multiply_shorts(Words(even[part] + x_odd), Words(odd[part] + x_even)));
        }
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      const int row = i / kParts, part = i % kParts;
      finish(dots[i], weights.scales[part], x[row], sums + row * kPairSums + part * kLanes);
    }
  }
};

template <class Format>
using Tile = std::conditional_t<Format::kBits == 8, ShortTile<Format>, ByteTile<Format>>;

}  // namespace gemma::isa

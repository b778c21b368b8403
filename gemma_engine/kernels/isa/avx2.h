// x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
using Floats = float __attribute__((vector_size(32)));

GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
GEMMA_INLINE Floats from_half(const uint16_t* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
GEMMA_INLINE void to_half(uint16_t* to, Floats x) {
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

GEMMA_INLINE __m256i splat(const void* word) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(word)));
}

// Without this the compiler reassociates a chain of integer sums into a tree that spills registers.
GEMMA_INLINE void settle(__m256i& sum) { asm volatile("" : "+x"(sum)); }

GEMMA_INLINE void add_scaled(float* sums, __m256i dots, Floats weight_scales, float scale) {
  write(sums, fma(_mm256_cvtepi32_ps(dots), weight_scales * scale, read<Floats>(sums)));
}

// The byte multiply-add saturates on full-range operands, so q8 is multiplied in 16 bits.
struct Q8 {
  // Bytes (0, 2) and (1, 3) of every four, widened.
  struct Pairs {
    __m256i even, odd;
    Pairs() = default;
    explicit Pairs(__m256i bytes)
        : even(_mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8)), odd(_mm256_srai_epi16(bytes, 8)) {}
  };

  struct Input {
    int32_t even[8], odd[8];
    float scale;
    int32_t self_product;  // even . odd

    Input(const QuantisedBlock& block) : scale(block.scale), self_product(0) {
      const Pairs pairs(read<__m256i>(block.values));
      write(even, pairs.even);
      write(odd, pairs.odd);
      const auto products = bit_cast<__v8si>(_mm256_madd_epi16(pairs.even, pairs.odd));
      for (int lane = 0; lane < kLanes; ++lane) self_product += products[lane];
    }
  };

  static GEMMA_INLINE void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    if (rows == 1) return direct<1>(block, x, sums);
    if (rows == 2) return direct<2>(block, x, sums);
    if (rows == 3) return direct<3>(block, x, sums);
    const Widened weights(block);
    int row = 0;
    for (; row + 3 <= rows; row += 3) winograd<3>(weights, x + row, sums + row * kPanel);
    if (rows - row == 2) winograd<2>(weights, x + row, sums + row * kPanel);
    if (rows - row == 1) winograd<1>(weights, x + row, sums + row * kPanel);
  }

 private:
  template <int kRows>
  static GEMMA_INLINE void direct(const uint8_t* block, const Input* x, float* sums) {
    __m256i dots[kRows][2] = {};
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      GEMMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Pairs w(read<__m256i>(block + step * 64 + half * 32));
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const __m256i even = _mm256_madd_epi16(w.even, splat(x[row].even + step));
          const __m256i odd = _mm256_madd_epi16(w.odd, splat(x[row].odd + step));
          settle(dots[row][half] = _mm256_add_epi32(dots[row][half], _mm256_add_epi32(even, odd)));
        }
      }
    }
    GEMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats scales = from_half(block_scales<kQ8>(block) + half * kLanes);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_scaled(sums + row * kPanel + half * kLanes, dots[row][half], scales, x[row].scale);
      }
    }
  }

  struct Widened {
    Pairs pairs[8][2];
    __m256i minus_self_product[2];
    Floats scales[2];

    GEMMA_INLINE explicit Widened(const uint8_t* block) {
      GEMMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        __m256i total = _mm256_setzero_si256();
        GEMMA_UNROLL
        for (int step = 0; step < 8; ++step) {
          const Pairs w(read<__m256i>(block + step * 64 + half * 32));
          pairs[step][half] = w;
          settle(total = _mm256_sub_epi32(total, _mm256_madd_epi16(w.even, w.odd)));
        }
        minus_self_product[half] = total;
        scales[half] = from_half(block_scales<kQ8>(block) + half * kLanes);
      }
    }
  };

  // Winograd's inner product: w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1, where the last two terms
  // are known in advance. It trades half the multiplications for additions, and Zen 1 and 2 have three
  // vector adders but one integer multiplier.
  template <int kRows>
  static GEMMA_INLINE void winograd(const Widened& weights, const Input* x, float* sums) {
    __m256i dots[kRows][2];
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      GEMMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        dots[row][half] = _mm256_sub_epi32(weights.minus_self_product[half], splat(&x[row].self_product));
      }
    }
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      const Pairs w[2] = {weights.pairs[step][0], weights.pairs[step][1]};
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const __m256i even = splat(x[row].even + step), odd = splat(x[row].odd + step);
        GEMMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          const __m256i product =
              _mm256_madd_epi16(_mm256_add_epi16(w[half].even, odd), _mm256_add_epi16(w[half].odd, even));
          settle(dots[row][half] = _mm256_add_epi32(dots[row][half], product));
        }
      }
    }
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      GEMMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        add_scaled(sums + row * kPanel + half * kLanes, dots[row][half], weights.scales[half], x[row].scale);
      }
    }
  }
};

// A block's 32 products of a nibble and a byte fit 16 bits in two halves: 16 * 15 * 127 < 32768.
struct Q4 {
  struct Input {
    int8_t values[kBlock];
    float scale;
    int32_t offset;  // what the 8 in every nibble adds to a dot

    Input(const QuantisedBlock& block) : scale(block.scale), offset(8 * block.sum) {
      std::memcpy(values, block.values, kBlock);
    }
  };

  static GEMMA_INLINE void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    const __m256i nibble = _mm256_set1_epi8(15), ones = _mm256_set1_epi16(1);
    GEMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      __m256i weights[8];
      GEMMA_UNROLL
      for (int step = 0; step < 4; ++step) {
        const __m256i bytes = read<__m256i>(block + step * 64 + half * 32);
        weights[2 * step] = _mm256_and_si256(bytes, nibble);
        weights[2 * step + 1] = _mm256_and_si256(_mm256_srli_epi16(bytes, 4), nibble);
      }
      const Floats scales = from_half(block_scales<kQ4>(block) + half * kLanes);
      for (int row = 0; row < rows; ++row) {
        __m256i pairs = _mm256_maddubs_epi16(weights[0], splat(x[row].values));
        GEMMA_UNROLL
        for (int step = 1; step < 8; ++step) {
          const __m256i products = _mm256_maddubs_epi16(weights[step], splat(x[row].values + 4 * step));
          settle(pairs = _mm256_add_epi16(pairs, products));
        }
        const __m256i dots = _mm256_sub_epi32(_mm256_madd_epi16(pairs, ones), splat(&x[row].offset));
        add_scaled(sums + row * kPanel + half * kLanes, dots, scales, x[row].scale);
      }
    }
  }
};

}  // namespace gemma::isa

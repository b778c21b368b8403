// x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
using Floats = float __attribute__((vector_size(32)));

// Spelt out, because the compiler picks forms that move the sum to another register, and then spills.
GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

GEMMA_INLINE Floats from_half(const uint16_t* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
GEMMA_INLINE void to_half(uint16_t* to, Floats x) {
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

GEMMA_INLINE __m256i splat(const void* word) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(word)));
}

// Left to itself the compiler reassociates integer sums into trees, and tries to hold a whole unpacked block
// in sixteen registers. Either way it spills. These keep sums, loads and blocks where they are written.
GEMMA_INLINE void add32(__m256i& sum, __m256i term) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(term));
}
GEMMA_INLINE void add16(__m256i& sum, __m256i term) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(term));
}

GEMMA_INLINE __m256i fetch(const __m256i& from) {
  __m256i value;
  asm volatile("vmovdqa %1, %0" : "=x"(value) : "m"(from));
  return value;
}

template <class T>
GEMMA_INLINE void in_memory(T& value) {
  asm volatile("" : "+m"(value));
}

GEMMA_INLINE void add_scaled(float* sums, __m256i dots, Floats weight_scales, float scale) {
  write(sums, _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), weight_scales * scale, read<Floats>(sums)));
}

// The byte multiply-add saturates on full-range operands, so q8 is multiplied in 16 bits: bytes 0 and 2 of
// every four are the "even" pair, and 1 and 3 the "odd". Weights get 128 added, as zeros are cheaper to
// extend than signs.
struct Q8 {
  struct Input {
    int32_t even[8], odd[8];
    float scale;
    int32_t direct_start, winograd_start;  // minus what each method would add to every dot

    Input(const QuantisedBlock& block) : scale(block.scale), direct_start(-128 * block.sum) {
      const __m256i bytes = read<__m256i>(block.values);
      const __m256i evens = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8),
                    odds = _mm256_srai_epi16(bytes, 8);
      write(even, evens);
      write(odd, odds);
      const auto products = bit_cast<__v8si>(_mm256_madd_epi16(evens, odds));
      winograd_start = direct_start;
      for (int lane = 0; lane < kLanes; ++lane) winograd_start -= products[lane];
    }
  };

  static GEMMA_INLINE void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    if (rows == 1) return direct<1>(block, x, sums);
    if (rows == 2) return direct<2>(block, x, sums);
    if (rows == 3) return direct<3>(block, x, sums);
    if (rows == 4) return direct<4>(block, x, sums);
    Widened weights;
    widen(block, weights);
    for (; rows >= 3; rows -= 3, x += 3, sums += 3 * kPanel) winograd<3>(weights, x, sums);
    if (rows == 2) winograd<2>(weights, x, sums);
    if (rows == 1) winograd<1>(weights, x, sums);
  }

 private:
  static GEMMA_INLINE void load(const uint8_t* from, __m256i& even, __m256i& odd) {
    const __m256i bytes = _mm256_xor_si256(read<__m256i>(from), _mm256_set1_epi8(-128));
    even = _mm256_and_si256(bytes, _mm256_set1_epi16(255));
    odd = _mm256_srli_epi16(bytes, 8);
  }

  template <int kRows>
  static GEMMA_INLINE void direct(const uint8_t* block, const Input* x, float* sums) {
    GEMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      __m256i dots[kRows];
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) dots[row] = splat(&x[row].direct_start);
      GEMMA_UNROLL
      for (int step = 0; step < 8; ++step) {
        __m256i even, odd;
        load(block + step * 64 + half * 32, even, odd);
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const __m256i products = _mm256_add_epi32(_mm256_madd_epi16(even, splat(x[row].even + step)),
                                                    _mm256_madd_epi16(odd, splat(x[row].odd + step)));
          add32(dots[row], products);
        }
      }
      const Floats scales = from_half(block_scales<kQ8>(block) + half * kLanes);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_scaled(sums + row * kPanel + half * kLanes, dots[row], scales, x[row].scale);
      }
    }
  }

  struct Widened {
    __m256i even[8][2], odd[8][2], self_products[2];
    Floats scales[2];
  };

  static GEMMA_INLINE void widen(const uint8_t* block, Widened& weights) {
    GEMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      __m256i products = _mm256_setzero_si256();
      GEMMA_UNROLL
      for (int step = 0; step < 8; ++step) {
        __m256i &even = weights.even[step][half], &odd = weights.odd[step][half];
        load(block + step * 64 + half * 32, even, odd);
        add32(products, _mm256_madd_epi16(even, odd));
      }
      weights.self_products[half] = products;
      weights.scales[half] = from_half(block_scales<kQ8>(block) + half * kLanes);
    }
    in_memory(weights);
  }

  // Winograd's inner product: w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1, where the last two terms
  // are known in advance. It trades half the multiplications for additions, and Zen 1 and 2 have three
  // vector adders but one integer multiplier.
  template <int kRows>
  static GEMMA_INLINE void winograd(const Widened& weights, const Input* x, float* sums) {
    __m256i dots[2 * kRows];
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      dots[i] = _mm256_sub_epi32(splat(&x[i / 2].winograd_start), weights.self_products[i % 2]);
    }
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      const __m256i even[] = {fetch(weights.even[step][0]), fetch(weights.even[step][1])};
      const __m256i odd[] = {fetch(weights.odd[step][0]), fetch(weights.odd[step][1])};
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const __m256i x_even = splat(x[row].even + step), x_odd = splat(x[row].odd + step);
        GEMMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          const __m256i a = _mm256_add_epi16(even[half], x_odd), b = _mm256_add_epi16(odd[half], x_even);
          add32(dots[2 * row + half], _mm256_madd_epi16(a, b));
        }
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i)
      add_scaled(sums + i * kLanes, dots[i], weights.scales[i % 2], x[i / 2].scale);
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
    Unpacked weights;
    unpack(block, weights);
    for (; rows >= 4; rows -= 4, x += 4, sums += 4 * kPanel) tile<4>(weights, x, sums);
    if (rows == 3) tile<3>(weights, x, sums);
    if (rows == 2) tile<2>(weights, x, sums);
    if (rows == 1) tile<1>(weights, x, sums);
  }

 private:
  struct Unpacked {
    __m256i nibbles[8][2];
    Floats scales[2];
  };

  static GEMMA_INLINE void unpack(const uint8_t* block, Unpacked& weights) {
    GEMMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      GEMMA_UNROLL
      for (int step = 0; step < 8; ++step) {
        const __m256i bytes = read<__m256i>(block + step / 2 * 64 + half * 32);
        weights.nibbles[step][half] =
            _mm256_and_si256(step % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
      }
      weights.scales[half] = from_half(block_scales<kQ4>(block) + half * kLanes);
    }
    in_memory(weights);
  }

  template <int kRows>
  static GEMMA_INLINE void tile(const Unpacked& weights, const Input* x, float* sums) {
    __m256i pairs[2 * kRows] = {};
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      const __m256i nibbles[] = {fetch(weights.nibbles[step][0]), fetch(weights.nibbles[step][1])};
      GEMMA_UNROLL
      for (int i = 0; i < 2 * kRows; i += 2) {
        const __m256i four = splat(x[i / 2].values + 4 * step);
        add16(pairs[i], _mm256_maddubs_epi16(nibbles[0], four));
        add16(pairs[i + 1], _mm256_maddubs_epi16(nibbles[1], four));
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const __m256i dots = _mm256_madd_epi16(pairs[i], _mm256_set1_epi16(1));
      add_scaled(sums + i * kLanes, _mm256_sub_epi32(dots, splat(&x[i / 2].offset)), weights.scales[i % 2],
                 x[i / 2].scale);
    }
  }
};

}  // namespace gemma::isa

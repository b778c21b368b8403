// x86-64 with AVX-512 and VNNI: Cascade Lake, Zen 4 and later. One register holds a whole panel.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 16;
constexpr int kTileRows = 8;
using Floats = float __attribute__((vector_size(64)));

GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
GEMMA_INLINE Floats from_half(const uint16_t* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
GEMMA_INLINE void to_half(uint16_t* to, Floats x) {
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// VNNI multiplies unsigned by signed bytes, so the weights carry an offset that the row's sum undoes.
template <Precision kPrecision>
struct Vnni {
  using Input = QuantisedBlock;

  static GEMMA_INLINE void accumulate(const uint8_t* block, const Input* x, int rows, float* sums) {
    __m512i weights[8];
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      if constexpr (kPrecision == kQ8) {
        weights[step] = _mm512_xor_si512(read<__m512i>(block + step * 64), _mm512_set1_epi8(-128));
      } else {
        const __m512i bytes = read<__m512i>(block + step / 2 * 64);
        weights[step] =
            _mm512_and_si512(step % 2 ? _mm512_srli_epi16(bytes, 4) : bytes, _mm512_set1_epi8(15));
      }
    }
    const Floats scales = from_half(block_scales<kPrecision>(block));
    int row = 0;
    for (; row + 4 <= rows; row += 4) tile<4>(weights, scales, x + row, sums + row * kPanel);
    for (; row < rows; ++row) tile<1>(weights, scales, x + row, sums + row * kPanel);
  }

 private:
  static constexpr int kOffset = kPrecision == kQ8 ? 128 : 8;

  template <int kRows>
  static GEMMA_INLINE void tile(const __m512i* weights, Floats scales, const Input* x, float* sums) {
    using Words = int32_t __attribute__((vector_size(64)));
    __m512i dots[kRows];
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) dots[row] = _mm512_set1_epi32(-kOffset * x[row].sum);
    GEMMA_UNROLL
    for (int step = 0; step < 8; ++step) {
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const __m512i four = _mm512_set1_epi32(read<int32_t>(x[row].values + 4 * step));
        dots[row] = _mm512_dpbusd_epi32(dots[row], weights[step], four);
      }
    }
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats dot = __builtin_convertvector(bit_cast<Words>(dots[row]), Floats);
      write(sums + row * kPanel, fma(dot, scales * x[row].scale, read<Floats>(sums + row * kPanel)));
    }
  }
};

using Q8 = Vnni<kQ8>;
using Q4 = Vnni<kQ4>;

}  // namespace gemma::isa

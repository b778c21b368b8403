// The vectors of AVX-512. One register holds a whole panel.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 16, kTileSums = 24, kTileVecs = 4, kDotRows = 4;
using Floats = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));

GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// With masks that keep everything: GCC 12 warns that the plain forms read an uninitialised value.
GEMMA_INLINE Floats from_half(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
}

GEMMA_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GEMMA_INLINE Words from_bytes(const uint8_t* from) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
}
GEMMA_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  const __m512i in_each_quarter = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table));
  return Words(_mm512_shuffle_epi8(in_each_quarter, __m512i(indices)));
}
GEMMA_INLINE Words gather(const int32_t* table, Words indices) {
  return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(indices), table, 4));
}

GEMMA_INLINE Words splat(const void* word) { return read<int32_t>(word) - Words{}; }

}  // namespace gemma::isa

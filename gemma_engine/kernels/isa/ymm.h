// The vectors of AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace gemma::isa {

constexpr int kLanes = 8, kTileSums = 6, kTileVecs = 1, kDotRows = 4;
using Floats = float __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(32)));

// Spelt out, because the compiler picks forms that move the sum to another register, and then spills.
GEMMA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

GEMMA_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
GEMMA_INLINE Floats from_half(const uint16_t* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

GEMMA_INLINE Words from_bytes(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
GEMMA_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(indices)));
}
GEMMA_INLINE Words gather(const int32_t* table, Words indices) {
  return Words(_mm256_i32gather_epi32(table, __m256i(indices), 4));
}

GEMMA_INLINE Words splat(const void* word) {
  return Words(_mm256_broadcast_ss(static_cast<const float*>(word)));
}

GEMMA_INLINE Words multiply_bytes(Words unsigned_bytes, Words bytes) {
  return Words(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(bytes)));
}
GEMMA_INLINE Words multiply_shorts(Words a, Words b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// Left to itself the compiler reassociates integer sums into trees, and tries to hold a whole unpacked block
// in sixteen registers. Either way it spills. These keep sums, loads and blocks where they are written.
GEMMA_INLINE void add32(Words& sum, Words term) { asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(term)); }
GEMMA_INLINE void add16(Words& sum, Words term) { asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(term)); }

GEMMA_INLINE Words fetch(const Words& from) {
  Words value;
  asm volatile("vmovdqa %1, %0" : "=x"(value) : "m"(from));
  return value;
}

template <class T>
GEMMA_INLINE void in_memory(T& value) {
  asm volatile("" : "+m"(value));
}

}  // namespace gemma::isa

#include "madd.h"

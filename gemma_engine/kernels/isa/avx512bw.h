// x86-64 with AVX-512 but no VNNI: Skylake.
#pragma once

#include "zmm.h"

namespace gemma::isa {

GEMMA_INLINE Words multiply_bytes(Words unsigned_bytes, Words bytes) {
  return Words(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(bytes)));
}
GEMMA_INLINE Words multiply_shorts(Words a, Words b) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

// Left to itself the compiler reassociates integer sums into trees, which spill even from 32 registers.
#ifdef __AVX512BW__
GEMMA_INLINE void add32(Words& sum, Words term) { asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term)); }
GEMMA_INLINE void add16(Words& sum, Words term) { asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(term)); }
#else  // under emulation
GEMMA_INLINE void add32(Words& sum, Words term) { sum += term; }
GEMMA_INLINE void add16(Words& sum, Words term) {
  sum = Words(_mm512_add_epi16(__m512i(sum), __m512i(term)));
}
#endif

// A whole unpacked block does fit.
GEMMA_INLINE Words fetch(const Words& from) { return from; }
template <class T>
GEMMA_INLINE void in_memory(T&) {}

}  // namespace gemma::isa

#include "madd.h"

namespace gemma::isa {

template <class Format>
using Tile = std::conditional_t<Format::kBits == 8, FlipTile<Format>, ByteTile<Format>>;

}  // namespace gemma::isa

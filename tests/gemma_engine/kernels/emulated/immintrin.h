// Stands in for the compiler's header, so that the AVX-512 kernels' logic can run on a CPU without it.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// Older releases of SIMDe have these two only at half the width.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 floats;
  for (int i = 0; i < 16; ++i) floats[i] = reinterpret_cast<_Float16*>(&halves)[i];
  return floats;
}

inline __m256i _mm512_cvtps_ph(__m512 floats, int) {
  __m256i halves;
  for (int i = 0; i < 16; ++i) reinterpret_cast<_Float16*>(&halves)[i] = floats[i];
  return halves;
}

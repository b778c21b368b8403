// Stands in for the compiler's header, so that the AVX-512 and AMX kernels' logic can run on a CPU without
// them.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include "amx.h"

// Older releases of SIMDe lack the first, and round twice in the second.
#undef _mm512_maskz_cvtph_ps
#undef _mm512_fmadd_ps

inline __m512 _mm512_maskz_cvtph_ps(int, __m256i halves) {
  __m512 floats;
  for (int i = 0; i < 16; ++i) floats[i] = reinterpret_cast<_Float16*>(&halves)[i];
  return floats;
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// From Intel's manual: the second of each pair goes first.
[[gnu::noinline]] inline __m512 emulated_dpbf16_ps(__m512 sums, __m512i a, __m512i b) {
  const auto at = [](const __m512i& all, int i) {
    return emulated::from_bf16(reinterpret_cast<const uint8_t*>(&all) + 2 * i);
  };
  for (int lane = 0; lane < 16; ++lane) {
    for (int i : {2 * lane + 1, 2 * lane}) sums[lane] = __builtin_fmaf(at(a, i), at(b, i), sums[lane]);
  }
  return sums;
}

#undef _mm512_maskz_cvtepu8_epi32
#undef _mm512_maskz_broadcast_i32x4
#undef _mm512_mask_i32gather_epi32
using Lanes = int32_t __attribute__((vector_size(64)));

inline __m512i _mm512_maskz_cvtepu8_epi32(int, __m128i bytes) {
  Lanes lanes;
  for (int i = 0; i < 16; ++i) lanes[i] = reinterpret_cast<uint8_t*>(&bytes)[i];
  return __m512i(lanes);
}

inline __m512i _mm512_maskz_broadcast_i32x4(int, __m128i quarter) {
  return simde_mm512_broadcast_i32x4(quarter);
}

inline __m512i _mm512_mask_i32gather_epi32(__m512i, int, __m512i indices, const int32_t* table, int) {
  Lanes lanes = Lanes(indices);
  for (int i = 0; i < 16; ++i) lanes[i] = table[lanes[i]];
  return __m512i(lanes);
}

// Called, not copied into each unrolled loop, which would take minutes to compile.
#undef _mm512_dpbusd_epi32
[[gnu::noinline]] inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sums, a, b);
}

// Some releases give this alias four parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

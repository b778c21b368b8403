// What the instruction sets share. Each header beside this one defines, in namespace gemma::isa:
//
//   Floats, kLanes           its vector of floats
//   kTileRows                how many rows of kPanel sums its registers hold
//   fma, from_half, to_half  what the compiler's vector extensions cannot say
//   Q8, Q4                   accumulate(block, x, rows, sums): for each row and each of the block's
//                            kPanel outputs, sums = fma(exact integer dot, weight scale * x.scale, sums)
//
// The dots are exact, so it does not matter how, or for how many rows at once, they are computed.
#pragma once

#include <cstdint>
#include <cstring>

#include "../kernels.h"

#define GEMMA_INLINE inline __attribute__((always_inline))
#define GEMMA_UNROLL _Pragma("GCC unroll 16")

namespace gemma {

// kBlock activations, rounded as Q8_0 rounds weights.
struct QuantisedBlock {
  int8_t values[kBlock];
  float scale;
  int32_t sum;  // of the values: undoes the offset of unsigned weights
};

constexpr int kScaleBytes = kPanel * sizeof(uint16_t);

template <Precision kPrecision>
GEMMA_INLINE const uint16_t* block_scales(const uint8_t* block) {
  return reinterpret_cast<const uint16_t*>(block + kPrecision - kScaleBytes);
}

template <Precision kPrecision>
GEMMA_INLINE int block_value(const uint8_t* block, int row, int column) {
  if constexpr (kPrecision == kQ8) return static_cast<int8_t>(block[column / 4 * 64 + row * 4 + column % 4]);
  return (block[column / 8 * 64 + row * 4 + column % 4] >> (column & 4) & 15) - 8;
}

template <class T>
GEMMA_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
GEMMA_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
GEMMA_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

}  // namespace gemma

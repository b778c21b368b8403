// What the instruction sets share. Each variant's header defines, in namespace gemma::isa:
//
//   Floats, Words, kLanes    its vectors
//   kTileSums, kTileVecs     how many Vecs of sums its registers hold, and how many are best side by side
//   fma, from_half, to_half  what the compiler's vector extensions cannot say
//   from_bytes               kLanes bytes, each in a lane of its own
//   look_up, gather          table[index] for each byte, from sixteen bytes; and for each lane, from words
//   Tile<Format>             the product of one block of two panels with any number of rows
//
// A Tile has an `Input`, made from a QuantisedBlock, and `accumulate(a, b, x, rows, sums)`, where a and b are
// `Format`s and sums is [row][a, b][kPanel]. For each group of Format::kGroup columns in turn, it must do
//
//   sums = fma(float(dot) * weight scale, x.scale, sums)
//
// and then, if the format has minimums, sums = fma(minimum, x.scale * the sum of x's values, sums). The dots
// are exact integers, so it does not matter how, or for how many rows at once, they are computed.
#pragma once

#include <cstdint>
#include <cstring>

#include "../kernels.h"

#ifdef GEMMA_CHECKS_ONLY  // Under a sanitizer or an emulator, unrolled tiles take minutes to compile.
#define GEMMA_INLINE inline
#define GEMMA_INLINE_LAMBDA
#define GEMMA_UNROLL
#else
#define GEMMA_INLINE inline __attribute__((always_inline))
#define GEMMA_INLINE_LAMBDA __attribute__((always_inline))
#define GEMMA_UNROLL _Pragma("GCC unroll 32")
#endif

namespace gemma {

constexpr int kSteps = kBlock / 4;  // a 32-bit lane holds four columns of a row
constexpr int kRowPadding = 16;  // a tile may read inputs, and spoil sums, up to a multiple of this many rows
constexpr int kPairSums = 2 * kPanel;  // for each row of activations

// kBlock activations, rounded as Q8_0 rounds weights.
struct QuantisedBlock {
  int8_t values[kBlock];
  float scale;
  int32_t half_sums[2];  // of the values: they undo the offset of unsigned weights

  int32_t sum() const { return half_sums[0] + half_sums[1]; }
};

// The input of a tile that multiplies unsigned weights, whose dots start from kStart.
template <class Format, int32_t kStart = 0>
struct OffsetInput {
  static constexpr int kGroups = kBlock / Format::kGroup;

  int8_t values[kBlock];
  float scale, scaled_sum;
  int32_t starts[kGroups];  // less what the weights' offset will add

  explicit OffsetInput(const QuantisedBlock& block) : scale(block.scale), scaled_sum(scale * block.sum()) {
    std::memcpy(values, block.values, kBlock);
    for (int group = 0; group < kGroups; ++group) {
      starts[group] = kStart - Format::kOffset * (kGroups == 1 ? block.sum() : block.half_sums[group]);
    }
  }
};

// Adding this to a float below 2^22 rounds it to an integer, left in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr int32_t kRounderBits = 0x4b400000;

// Hardware prefetchers stop at every 4 KiB page, and cannot see what follows a burst of arithmetic.
// What streams from memory is fetched only into the second level, which can wait for many more lines at once:
// on Zen 4 a product then reads at 90% of the memory's speed, not 75%.
enum CacheLevel { kSecondLevel = 2, kFirstLevel = 3 };

template <int kBytes, CacheLevel kInto = kFirstLevel>
GEMMA_INLINE void prefetch(const void* from, int64_t distance) {
  GEMMA_UNROLL
  for (int offset = 0; offset < kBytes; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + distance + offset),
                       0, kInto);
  }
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

// What the instruction sets share. Each variant's header defines, in namespace gemma::isa:
//
//   Floats, Words, kLanes    its vectors
//   kTileSums, kTileVecs     how many Vecs of sums its registers hold, and how many are best side by side
//   kDotRows                 how many rows of integer dots they hold, that many Vecs wide
//   fma, max, from_half      what the compiler's vector extensions cannot say
//   from_bytes               kLanes bytes, each in a lane of its own
//   look_up, gather          table[index] for each byte, from sixteen bytes; and for each lane, from words
//   splat                    the same 32 bits in every lane
//   add_short_dots           to each lane of some vectors, the dot of two pairs of 16-bit integers
//   int8_dots                the exact dots of some Int8Inputs with the weights that load(step, i) gives
//   Tile<Format>             the product of one block of two panels with any number of rows
//
// A Tile has an `Input`, made from a QuantisedBlock, and `accumulate(a, b, x, rows, sums)`, where a and b are
// `Format`s and sums is [row][a, b][kPanel]. For each group of Format::kGroup columns in turn, it must do
//
//   sums = fma(float(dot) * weight scale, x.scale, sums)
//
// and then, if the format has minimums, sums = fma(minimum, x.scale * the sum of x's values, sums). The dots
// are exact integers, so it does not matter how, or for how many rows at once, they are computed.
//
// Its weights are prefetched for it, unless it is a `PrefetchingTile`, which also takes how far `ahead` to.
//
// The tiles for bf16 and int8 take several panels: `accumulate(Blocks, InputRows, sums)`.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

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

constexpr int kInt8Blocks = kInt8Columns / kBlock, kInt8Steps = kInt8Columns / 4;
constexpr int kInt8Scales = kInt8Columns * kPanel;  // where they are in a panel's bytes

constexpr int kRunRows = 128;  // their sums for a pair of panels, 16 KiB, stay in the first-level cache
constexpr int kPairStride = (kRunRows + 1) * kPairSums;  // not a multiple of 4 KiB, which would alias
constexpr int kFewRows = 16;                             // with more, a product is bound by arithmetic

inline int divide_up(int count, int size) { return (count + size - 1) / size; }

constexpr int sum_offset(int panel, int row) {
  return panel / 2 * kPairStride + row * kPairSums + panel % 2 * kPanel;
}

// `count` consecutive blocks of each of some panels. For few rows it is 1.
template <int kPanels>
struct Blocks {
  const uint8_t* at[kPanels];
  int count;
  int64_t ahead;  // from each of their bytes to one that is worth prefetching
};

template <class Input>
struct InputRows {
  const Input* first;
  int stride, rows;

  const Input& at(int block, int row) const { return first[block * stride + row]; }
};

struct PrefetchingTile {};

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

// One step's turn at prefetching a block. On Zen 3, a burst of all its lines stalls the loads behind it, and
// makes a product with one row a fifth slower.
template <class Format>
GEMMA_INLINE void prefetch_in_turn(Format block, int64_t distance, int step) {
  constexpr int kLines = (Format::kBytes / Format::kBlocks + 63) / 64;
  GEMMA_UNROLL
  for (int line = 0; line < kLines; ++line)
    if (line * kSteps / kLines == step) prefetch<64, kSecondLevel>(block.data, distance + line * 64);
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

// Calls tile(count, first) over [0, rows), with `count` a compile-time constant, so that sums stay in
// registers.
template <int kMost, class Tile>
GEMMA_INLINE void for_row_tiles(int rows, const Tile& tile, int first = 0) {
  for (; first + kMost <= rows; first += kMost) tile(std::integral_constant<int, kMost>{}, first);
  if constexpr (kMost > 1) for_row_tiles<kMost - 1>(rows, tile, first);
}

// A 16-bit lane meets the first two, or the last two, of every four columns. Each of these is minus what the
// weights' offset adds to such a lane over some steps, modulo 2^16.
struct ShortStarts {
  int16_t first, last;
};

template <int kCount>
GEMMA_INLINE ShortStarts short_starts(const int8_t* values, int offset) {
  constexpr uint64_t kSigns = 0x8080808080808080, kLowBytes = 0x00ff00ff00ff00ff;
  uint64_t sums = 0;  // four of 16 bits, of values made unsigned
  for (int step = 0; step < kCount; step += 2) {
    const uint64_t eight = read<uint64_t>(values + 4 * step) ^ kSigns;
    sums += (eight & kLowBytes) + (eight >> 8 & kLowBytes);
  }
  sums += sums >> 32;
  const auto start = [&](uint16_t sum) { return int16_t(-offset * (sum - 2 * kCount * 128)); };
  return {start(sums), start(sums >> 16)};
}

// To the nearest, and ties to even.
GEMMA_INLINE uint16_t to_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct alignas(64) Bf16Input {
  uint16_t values[kBlock];

  explicit Bf16Input(const float* x) {
    for (int k = 0; k < kBlock; ++k) values[k] = to_bf16(x[k]);
  }
};

}  // namespace gemma

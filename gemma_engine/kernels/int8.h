// The int8 precision, which scales kInt8Columns columns at once, so that integer sums run long.
//
// Weights and activations are both turned by the same Hadamard matrix first. That leaves their dots as they
// were, and spreads an outlier over all the columns, so that one scale serves them as well as four would.
//
// CPUs without VNNI multiply pairs of bytes into 16 bits, and are twice as fast if they can go on adding in
// 16 bits. So both sides are scaled to let them. A "run" is what one 16-bit lane meets in a block: the first
// two, or the last two, of every four columns. Its dot is at most the product of the two runs' lengths.
#pragma once

#include <array>
#include <cmath>

#include "vec.h"

namespace gemma {

// Rounding lengthens a run by 2 at most. The weights' limit is applied when they are packed.
constexpr int kLongestInputRun = 168, kLongestWeightRun = 190;
static_assert((kLongestInputRun + 2) * (kLongestWeightRun + 2) < 1 << 15);

// Rudin and Shapiro's signs. Without them, what all the columns have in common would become an outlier.
constexpr auto kInt8Signs = [] {
  std::array<float, kInt8Columns> signs{};
  for (int k = 0; k < kInt8Columns; ++k) signs[k] = __builtin_parity(k & k >> 1) ? -1 : 1;
  return signs;
}();

struct alignas(64) Int8Input {
  int8_t values[kInt8Columns];
  float scale;
  int32_t start;  // minus what the weights' offset of 128 adds to a dot
  ShortStarts run_starts[kInt8Blocks];

  explicit Int8Input(const float* x) {
    Vec turned[kVecs];
    GEMMA_UNROLL
    for (int i = 0; i < kVecs; ++i)
      turned[i] = Vec::load(x + i * Vec::kSize) * Vec::load(&kInt8Signs[i * Vec::kSize]);
    turn(turned);
    scale = scale_of(turned);

    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    int16_t rounded[kInt8Columns];
    GEMMA_UNROLL
    for (int i = 0; i < kVecs; ++i) (turned[i] * inverse).store(rounded + i * Vec::kSize);
    int16_t sum = 0;
    _Pragma("GCC unroll 1")  // or the compiler would unroll this loop in place of vectorising it
    for (int k = 0; k < kInt8Columns; ++k) {
      values[k] = rounded[k];
      sum += rounded[k];
    }
    start = -128 * sum;
    for (int block = 0; block < kInt8Blocks; ++block)
      run_starts[block] = short_starts<kSteps>(values + block * kBlock, 128);
  }

 private:
  static constexpr int kVecs = kInt8Columns / Vec::kSize;

  // The fast Walsh-Hadamard transform: within each Vec, and then between them.
  static GEMMA_INLINE void turn(Vec (&x)[kVecs]) {
    GEMMA_UNROLL
    for (Vec& each : x) each = butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(each))));
    GEMMA_UNROLL
    for (int apart : {1, 2, 4}) {
      GEMMA_UNROLL
      for (int i = 0; i < kVecs; ++i) {
        if (i & apart) continue;
        const Vec sum = x[i] + x[i + apart];
        x[i + apart] = x[i] - x[i + apart];
        x[i] = sum;
      }
    }
  }

  template <int kApart>
  static GEMMA_INLINE Vec butterflies(Vec x) {
    static constexpr auto kSigns = [] {
      std::array<float, Vec::kSize> signs{};
      for (int lane = 0; lane < Vec::kSize; ++lane) signs[lane] = lane & kApart ? -1 : 1;
      return signs;
    }();
    return fma(x, Vec::load(kSigns.data()), swapped<kApart>(x));
  }

  // A pair's sum must fit in a byte too, or its product with two weights of 255 would saturate.
  static GEMMA_INLINE float scale_of(const Vec (&x)[kVecs]) {
    Vec peaks = Vec::all(0), longest = peaks;
    GEMMA_UNROLL
    for (const Vec& each : x) peaks = max(max(abs(each), abs(each + swapped<1>(each))), peaks);
    GEMMA_UNROLL
    for (int i = 0; i < kVecs; i += 2) {
      Vec squares = x[i] * x[i] + x[i + 1] * x[i + 1];
      squares = squares + swapped<8>(squares);
      squares = squares + swapped<4>(squares);
      longest = max(longest, squares + swapped<1>(squares));
    }
    // One NaN has become all, and in this order it reaches the result through the scale.
    return std::max(std::sqrt(largest(longest)) / kLongestInputRun, largest(peaks) / 127);
  }
};

class Int8VectorTile {
 public:
  using Input = Int8Input;
  static constexpr int kMostPanels = 4, kMostBlocks = 1;

  template <int kPanels>
  GEMMA_INLINE void accumulate(const Blocks<kPanels>& blocks, InputRows<Input> x, float* sums) const {
    constexpr int kVecs = std::min(kPanels, isa::kTileVecs);
    const int turns = std::min(kMostTurns, divide_up(x.rows, isa::kDotRows));
    const int stride = divide_up(64, turns);
    for (int panel = 0; panel < kPanels; panel += kVecs) {
      for_row_tiles<isa::kDotRows>(x.rows, [&](auto rows, int first) GEMMA_INLINE_LAMBDA {
        const int turn = first / isa::kDotRows;
        const auto multiply = turn < turns ? tile<rows, kVecs, true> : tile<rows, kVecs, false>;
        const int64_t ahead = blocks.ahead + turn * kInt8Steps * stride;
        multiply(blocks.at + panel, ahead, stride, &x.at(0, first), sums + sum_offset(panel, first));
      });
    }
  }

 private:
  // The first tiles take turns to prefetch, so that memory is busy while they compute. If one did it all,
  // it would stall, and on Ice Lake a product of 16 rows would take 40% longer.
  static constexpr int kMostTurns = 8;

  // Prefetching starts `ahead` of each panel's block, and moves on by `stride` bytes at each step.
  template <int kRows, int kVecs, bool kPrefetches>
  static __attribute__((noinline)) void tile(const uint8_t* const* panels, int64_t ahead, int64_t stride,
                                             const Input* x, float* sums) {
    constexpr int kWidth = kVecs * Vec::kParts;
    isa::Words dots[kRows][kWidth];
    isa::int8_dots(dots, x, [&](int step, int i) GEMMA_INLINE_LAMBDA {
      const uint8_t* block = panels[i / Vec::kParts];
      if (kPrefetches && i % Vec::kParts == 0) prefetch<64, kSecondLevel>(block, ahead + step * stride);
      return read<isa::Words>(block + step * 64 + i % Vec::kParts * sizeof(isa::Words));
    });
    GEMMA_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      if (kPrefetches) prefetch<64, kSecondLevel>(panels[vec], ahead + kInt8Steps * stride);
      const Vec scales = Vec::load(reinterpret_cast<const float*>(panels[vec] + kInt8Scales));
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        float* to = sums + sum_offset(vec, row);
        const Vec scaled = Vec::of_integers(dots[row] + vec * Vec::kParts) * scales;
        fma(scaled, Vec::all(x[row].scale), Vec::load(to)).store(to);
      }
    }
  }
};

#ifdef GEMMA_HAS_INT8_MATRICES
using Int8Tile = isa::Int8MatrixTile<Int8VectorTile>;
#else
using Int8Tile = Int8VectorTile;
#endif

}  // namespace gemma

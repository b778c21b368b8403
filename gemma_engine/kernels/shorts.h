// What attention multiplies: vectors of 16-bit integers, each with a float scale.
//
// Their dots are exact, so every CPU gives the same bits, and most do twice as many as in float32. The limits
// here keep a dot within 32 bits. They leave keys and values more precise than float16 would.
#pragma once

#include <array>
#include <cmath>

#include "vec.h"

namespace gemma {

constexpr int kLargestShort = 32767;

// A dot is at most the product of two lengths, so a query or a key is scaled by its longest run of
// dimensions. Rounding lengthens a run by less than 6, and 46,306 squared is below 2^31.
constexpr int kRunDimensions = 128, kLongestRun = 46300;

// A weighted sum is at most the largest value times the sum of the weights. These two make the errors of both
// about equal, and leave room for rounding to add a half to each of 128 weights.
constexpr int kLargestValue = 10000, kWeightsTotal = 214000;

// Writes x / scale, rounded.
GEMMA_INLINE void round_to_shorts(const float* x, int size, float scale, int16_t* to) {
  const float inverse = scale > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < size; i += Vec::kSize) (Vec::load(x + i) * inverse).store(to + i);
}

struct Extent {
  float peak = 0, longest_run = 0;
  bool is_finite = true;

  Extent(const float* x, int size) {
    Vec peaks = Vec::all(0);
    for (int first = 0; first < size; first += kRunDimensions) {
      Vec squares = Vec::all(0);
      for (int i = first; i < std::min(size, first + kRunDimensions); i += Vec::kSize) {
        const Vec each = Vec::load(x + i);
        squares = fma(each, each, squares);
        peaks = max(abs(each), peaks);
      }
      const float length = std::sqrt(sum(squares));
      is_finite &= std::isfinite(length);
      longest_run = std::max(longest_run, length);
    }
    peak = largest(peaks);
  }
};

// These two give the scale, which is NaN unless x is finite.
inline float round_for_scores(const float* x, int size, int16_t* to) {
  const Extent extent(x, size);
  const float scale = std::max(extent.peak / kLargestShort, extent.longest_run / kLongestRun);
  round_to_shorts(x, size, scale, to);
  return extent.is_finite ? scale : NAN;
}

inline float round_value(const float* x, int size, int16_t* to) {
  const Extent extent(x, size);
  const float scale = extent.peak / kLargestValue;
  round_to_shorts(x, size, scale, to);
  return extent.is_finite ? scale : NAN;
}

// One KV head's share of a page. Each 32 bits hold the two numbers that one step of a dot multiplies:
//
//   keys    [dimension / 2][token][dimension % 2], then their scales
//   values  [dimension / 16][token / 2][dimension % 16][token % 2], then their scales
struct HeadPage {
  int16_t* keys;
  int size;

  static int shorts(int size) { return 2 * kPage * (size + kScaleShorts); }

  int16_t* values() const { return keys + shorts(size) / 2; }
  float* key_scales() const { return reinterpret_cast<float*>(keys + kPage * size); }
  float* value_scales() const { return reinterpret_cast<float*>(values() + kPage * size); }

  // `rounded` has room for one head.
  void store(int token, const float* key, const float* value, int16_t* rounded) const {
    const float key_scale = round_for_scores(key, size, rounded);
    for (int i = 0; i < size; i += 2) write(keys + i * kPage + 2 * token, read<int32_t>(rounded + i));

    const float value_scale = round_value(value, size, rounded);
    int16_t* to = values() + token / 2 * 2 * Vec::kSize + token % 2;
    for (int first = 0; first < size; first += Vec::kSize, to += kPage * Vec::kSize) {
      for (int i = 0; i < Vec::kSize; ++i) to[2 * i] = rounded[first + i];
    }

    // A masked value's scale is multiplied by zero, so it may never be NaN. The key's takes the fault, and so
    // fails whoever attends to this token, and nobody else.
    key_scales()[token] = std::isnan(value_scale) ? NAN : key_scale;
    value_scales()[token] = std::isnan(value_scale) ? 0 : value_scale;
  }
};

// A matrix kVecs squares wide. A square is 16 by 16 numbers that lie together: a page's tokens, by 16
// dimensions of their keys or of their values.
constexpr int kSquare = kPage * Vec::kSize, kMostSquares = kRunDimensions / Vec::kSize;

template <int kVecs>
struct Squares {
  int depth;
  std::array<const int16_t*, kVecs> at[kMostSquares];
  std::array<const int16_t*, kVecs> later[kMostSquares];  // as many that will be read next, to prefetch
};

// Calls take(row, vec, dots) with the product of the matrix and kRows rows of `x`, from `first`.
template <int kRows, int kVecs, class Take>
__attribute__((noinline)) void multiply_squares(RowsOf<const int16_t> x, int first,
                                                const Squares<kVecs>& matrix, const Take& given_take) {
  constexpr int kWidth = kVecs * Vec::kParts;
  isa::Words dots[kRows][kWidth] = {};
  const int16_t* factors = x[first];
  // The tiles take turns to prefetch a square, so that memory is busy all the while.
  const int tiles = divide_up(x.count, isa::kDotRows);
  int square = 0, own_turn = first / isa::kDotRows;
  do {
    const auto at = matrix.at[square];
    auto later = at;
    GEMMA_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      if (square * kVecs + vec != own_turn) continue;
      later[vec] = matrix.later[square][vec];
      own_turn += tiles;
    }
    GEMMA_UNROLL
    for (int pair = 0; pair < Vec::kSize / 2; ++pair, factors += 2) {
      isa::Words entries[kWidth];
      GEMMA_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const int16_t* line = at[i / Vec::kParts] + pair * 2 * Vec::kSize;
        if (i % Vec::kParts == 0) prefetch<64, kSecondLevel>(later[i / Vec::kParts], pair * 64);
        entries[i] = read<isa::Words>(line + i % Vec::kParts * 2 * isa::kLanes);
      }
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        isa::add_short_dots(dots[row], entries, isa::splat(factors + row * int64_t{x.width}));
    }
  } while (++square < matrix.depth);
  const Take take = given_take;  // or it would be read again after each store
  GEMMA_UNROLL
  for (int i = 0; i < kRows * kVecs; ++i) {
    const int row = i / kVecs, vec = i % kVecs;
    take(first + row, vec, Vec::of_integers(dots[row] + vec * Vec::kParts));
  }
}

template <int kVecs, class Take>
void multiply(RowsOf<const int16_t> x, const Squares<kVecs>& matrix, const Take& take) {
  for_row_tiles<isa::kDotRows>(x.count,
                               [&](auto rows, int first) { multiply_squares<rows>(x, first, matrix, take); });
}

}  // namespace gemma

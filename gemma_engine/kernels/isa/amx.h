// x86-64 with AMX: Sapphire Rapids and later. An AMX register, 16 rows of 64 bytes, is a "matrix" here.
#pragma once

#include <algorithm>
#include <optional>

#include "vnni.h"

#define GEMMA_HAS_BF16_TILE

namespace gemma::isa {

constexpr int kMatrixRows = 16;
static_assert(kRowPadding >= kMatrixRows);

// The intrinsics do not tell the compiler which memory they read.
GEMMA_INLINE void flush_to_memory(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

// Matrices 0 and 1 hold sums, 2 and 3 weights, and 4 and 5 activations. They are this thread's while it
// lives.
class Matrices {
 public:
  explicit Matrices(int column_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int index = 0; index < 6; ++index) {
      config.bytes[index] = index < 4 ? 64 : kBlock * column_bytes;
      config.rows[index] = index / 2 == 1 ? kBlock * column_bytes / 4 : kMatrixRows;
    }
    flush_to_memory(&config);
    _tile_loadconfig(&config);
  }
  ~Matrices() { _tile_release(); }
};

// The same exact dots as VNNI's, so it may leave to VNNI whatever that does faster.
template <class Format>
class Tile : VnniTile<Format> {
 public:
  using Input = typename VnniTile<Format>::Input;

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) {
    if (Format::kGroup != kBlock || rows < kMatrixRows)
      return VnniTile<Format>::accumulate(a, b, x, rows, sums);
    if (!matrices_) matrices_.emplace(1);
    Words weights[2][kSteps];
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i)
      weights[i / kSteps][i % kSteps] = (i < kSteps ? a : b).values(0, i % kSteps);
    flush_to_memory(weights);
    _tile_loadd(2, weights[0], 64);
    _tile_loadd(3, weights[1], 64);
    Scales scales = {{a.scale(0, 0), b.scale(0, 0)}, {}};
    if constexpr (Format::kHasMinimums) scales.minimum[0] = a.minimum(0), scales.minimum[1] = b.minimum(0);

    // Each run of rows is scaled while the next is multiplied.
    Words dots[2][kMatrixRows][2];
    multiply(x, dots[0]);
    for (int first = 0, turn = 0; first < rows; first += kMatrixRows, turn ^= 1) {
      if (first + kMatrixRows < rows) multiply(x + first + kMatrixRows, dots[turn ^ 1]);
      for (int row = first; row < std::min(rows, first + kMatrixRows); ++row) {
        add(dots[turn][row - first], scales, x[row], sums + row * kPairSums);
      }
    }
  }

 private:
  struct Scales {
    Floats scale[2], minimum[2];
  };

  static GEMMA_INLINE void multiply(const Input* x, Words (*dots)[2]) {
    _tile_loadd(4, x->values, sizeof(Input));
    _tile_zero(0);
    _tile_zero(1);
    _tile_dpbsud(0, 4, 2);
    _tile_dpbsud(1, 4, 3);
    flush_to_memory(dots);
    _tile_stored(0, &dots[0][0], sizeof *dots);
    _tile_stored(1, &dots[0][1], sizeof *dots);
  }

  static GEMMA_INLINE void add(const Words* dots, const Scales& scales, const Input& x, float* sums) {
    GEMMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats scaled =
          fma(Floats(dots[i] + splat(x.starts)), scales.scale[i], scales.scale[i] * -kRounder);
      Floats sum = fma(scaled, x.scale - Floats{}, read<Floats>(sums + i * kPanel));
      if constexpr (Format::kHasMinimums) sum = fma(scales.minimum[i], x.scaled_sum - Floats{}, sum);
      write(sums + i * kPanel, sum);
    }
  }

  std::optional<Matrices> matrices_;
};

// AMX adds in an order of its own, so every row must come this way, and the bits are not other CPUs'.
// Activations go in as two bfloat16 each, since rounding them to one would cost more accuracy than the cache
// does.
class Bf16Tile {
 public:
  struct alignas(64) Input {
    uint16_t high[kBlock], low[kBlock];

    explicit Input(const float* x) {
      for (int k = 0; k < kBlock; ++k) {
        high[k] = bit_cast<uint32_t>(x[k]) >> 16;
        const float rest = x[k] - bit_cast<float>(uint32_t{high[k]} << 16);
        low[k] = (uint64_t{bit_cast<uint32_t>(rest)} + 0x8000) >> 16;
      }
    }
  };

  static constexpr int kMostPanels = 2, kMostBlocks = 1;

  GEMMA_INLINE void accumulate(const uint8_t* const (&blocks)[2], int, int64_t ahead, const Input* x, int,
                               int rows, float* sums) const {
    for (const uint8_t* block : blocks) prefetch<kPanel * kBlock * 2>(block, ahead);
    flush_to_memory(sums);
    _tile_loadd(2, blocks[0], 64);
    _tile_loadd(3, blocks[1], 64);
    constexpr int kStride = kPairSums * sizeof(float);
    for (int first = 0; first < rows;
         first += kMatrixRows, x += kMatrixRows, sums += kMatrixRows * kPairSums) {
      _tile_loadd(0, sums, kStride);
      _tile_loadd(1, sums + kPanel, kStride);
      _tile_loadd(4, x->high, sizeof(Input));
      _tile_loadd(5, x->low, sizeof(Input));
      _tile_dpbf16ps(0, 4, 2);
      _tile_dpbf16ps(1, 4, 3);
      _tile_dpbf16ps(0, 5, 2);
      _tile_dpbf16ps(1, 5, 3);
      _tile_stored(0, sums, kStride);
      _tile_stored(1, sums + kPanel, kStride);
    }
  }

 private:
  Matrices matrices_{2};
};

}  // namespace gemma::isa

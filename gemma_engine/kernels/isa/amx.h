// x86-64 with AMX: Sapphire Rapids and later. An AMX register, 16 rows of 64 bytes, is a "matrix" here.
#pragma once

#include <algorithm>
#include <optional>

#include "vnni.h"

#define GEMMA_HAS_BF16_DOTS
#define GEMMA_HAS_INT8_MATRICES

namespace gemma::isa {

constexpr int kMatrixRows = 16;
static_assert(kRowPadding >= kMatrixRows);

// The intrinsics do not tell the compiler which memory they read.
GEMMA_INLINE void flush_to_memory(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

// Matrices 0 and 1 hold sums, 2, 3, 6 and 7 weights, and 4 and 5 activations, of which a row has `row_bytes`.
// They are this thread's while it lives.
class Matrices {
 public:
  explicit Matrices(int row_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int index = 0; index < 8; ++index) {
      const bool holds_weights = index & 2, holds_activations = index / 2 == 2;
      config.bytes[index] = holds_activations ? row_bytes : 64;
      config.rows[index] = holds_weights ? row_bytes / 4 : kMatrixRows;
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
    if (!matrices_) matrices_.emplace(kBlock);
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

// The same exact dots as `VectorTile`, which takes fewer rows than fill a matrix.
template <class VectorTile>
class Int8MatrixTile : public VectorTile {
 public:
  using Input = typename VectorTile::Input;

  template <int kPanels>
  GEMMA_INLINE void accumulate(const Blocks<kPanels>& blocks, InputRows<Input> x, float* sums) {
    if (x.rows < kMatrixRows) return VectorTile::accumulate(blocks, x, sums);
    if (!matrices_) matrices_.emplace(64);
    for (int panel = 0; panel < kPanels; panel += 2)
      pair(blocks.at[panel], blocks.at[panel + 1], blocks.ahead, x.first, x.rows,
           sums + sum_offset(panel, 0));
  }

 private:
  static void pair(const uint8_t* a, const uint8_t* b, int64_t ahead, const Input* x, int rows, float* sums) {
    _tile_loadd(2, a, 64);
    _tile_loadd(3, b, 64);
    _tile_loadd(6, a + kInt8Scales / 2, 64);
    _tile_loadd(7, b + kInt8Scales / 2, 64);
    const Floats scales[] = {read<Floats>(a + kInt8Scales), read<Floats>(b + kInt8Scales)};

    // Each run of rows is scaled while the next is multiplied.
    Words dots[2][kMatrixRows][2];
    multiply(x, dots[0]);
    for (const uint8_t* block : {a, b}) prefetch<kInt8, kSecondLevel>(block, ahead);
    for (int first = 0, turn = 0; first < rows; first += kMatrixRows, turn ^= 1) {
      if (first + kMatrixRows < rows) multiply(x + first + kMatrixRows, dots[turn ^ 1]);
      for (int row = first; row < std::min(rows, first + kMatrixRows); ++row) {
        GEMMA_UNROLL
        for (int i = 0; i < 2; ++i) {
          const Floats scaled =
              __builtin_convertvector(dots[turn][row - first][i] + x[row].start, Floats) * scales[i];
          float* to = sums + sum_offset(i, row);
          write(to, fma(scaled, x[row].scale - Floats{}, read<Floats>(to)));
        }
      }
    }
  }

  static GEMMA_INLINE void multiply(const Input* x, Words (*dots)[2]) {
    _tile_loadd(4, x->values, sizeof *x);
    _tile_loadd(5, x->values + 64, sizeof *x);
    _tile_zero(0);
    _tile_zero(1);
    _tile_dpbsud(0, 4, 2);
    _tile_dpbsud(1, 4, 3);
    _tile_dpbsud(0, 5, 6);
    _tile_dpbsud(1, 5, 7);
    flush_to_memory(dots);
    _tile_stored(0, &dots[0][0], sizeof *dots);
    _tile_stored(1, &dots[0][1], sizeof *dots);
  }

  std::optional<Matrices> matrices_;
};

// AMX adds in an order of its own, so every row must come this way, and the bits are not other CPUs'.
class Bf16DotTile {
 public:
  using Input = Bf16Input;
  static constexpr int kMostPanels = 2, kMostBlocks = 8;  // which fill a third of the first-level cache

  GEMMA_INLINE void accumulate(const Blocks<2>& blocks, InputRows<Input> x, float* sums) const {
    constexpr int kStride = kPairSums * sizeof(float);
    flush_to_memory(sums);
    for (int first = 0; first < x.rows; first += kMatrixRows, sums += kMatrixRows * kPairSums) {
      _tile_loadd(0, sums, kStride);
      _tile_loadd(1, sums + kPanel, kStride);
      for (int block = 0; block < blocks.count; ++block) {
        const uint8_t *a = blocks.at[0] + block * kBf16, *b = blocks.at[1] + block * kBf16;
        if (first == 0) prefetch<kBf16, kSecondLevel>(a, blocks.ahead);
        if (first == 0) prefetch<kBf16, kSecondLevel>(b, blocks.ahead);
        _tile_loadd(2, a, 64);
        _tile_loadd(3, b, 64);
        _tile_loadd(4, x.at(block, first).values, sizeof(Input));
        _tile_dpbf16ps(0, 4, 2);
        _tile_dpbf16ps(1, 4, 3);
      }
      _tile_stored(0, sums, kStride);
      _tile_stored(1, sums + kPanel, kStride);
    }
  }

 private:
  Matrices matrices_{64};
};

}  // namespace gemma::isa

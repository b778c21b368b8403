// The tiles for x86 without VNNI, at either width. The header that includes this has defined its
// instructions.
#pragma once

#include <algorithm>
#include <type_traits>

namespace gemma::isa {

constexpr int kParts = kPanel / kLanes;

// Each lane's two 16-bit sums as one of 32 bits.
GEMMA_INLINE Words widen(Words shorts) { return multiply_shorts(shorts, 0x10001 - Words{}); }

// The multiplications go first: Zen 3 then gives fewer of the additions to the ports that multiply.
template <int kCount>
GEMMA_INLINE void add_short_dots(Words (&dots)[kCount], const Words (&pairs)[kCount], Words factors) {
  Words products[kCount];
  GEMMA_UNROLL
  for (int i = 0; i < kCount; ++i) products[i] = multiply_shorts(pairs[i], factors);
  GEMMA_UNROLL
  for (int i = 0; i < kCount; ++i) add32(dots[i], products[i]);
}

// A run's 16-bit sum wraps on the way, but ends within its range.
template <int kRows, int kWidth, class Input, class Load>
GEMMA_INLINE void int8_dots(Words (&dots)[kRows][kWidth], const Input* x, const Load& load) {
  GEMMA_UNROLL
  for (int i = 0; i < kRows * kWidth; ++i) dots[i / kWidth][i % kWidth] = Words{};
  _Pragma("GCC unroll 1")
  for (int block = 0; block < kInt8Blocks; ++block) {
    in_memory(dots);
    Words shorts[kRows][kWidth];
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i)
      shorts[i / kWidth][i % kWidth] = splat(x[i / kWidth].run_starts + block);
    GEMMA_UNROLL
    for (int own = 0; own < kSteps; ++own) {
      const int step = block * kSteps + own;
      Words weights[kWidth];
      GEMMA_UNROLL
      for (int i = 0; i < kWidth; ++i) weights[i] = load(step, i);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Words four = splat(x[row].values + 4 * step);
        Words products[kWidth];
        GEMMA_UNROLL
        for (int i = 0; i < kWidth; ++i) products[i] = multiply_bytes(weights[i], four);
        GEMMA_UNROLL
        for (int i = 0; i < kWidth; ++i) add16(shorts[row][i], products[i]);
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i)
      dots[i / kWidth][i % kWidth] += widen(shorts[i / kWidth][i % kWidth]);
  }
}

GEMMA_INLINE Floats add_scaled(Floats sum, Words dots, Floats weight_scales, float scale) {
  return fma(__builtin_convertvector(dots, Floats) * weight_scales, scale - Floats{}, sum);
}

// For weights of six bits or fewer. Their offset aside, a whole group's products add up within 16 bits, so a
// sum that starts from what undoes the offset may wrap on the way.
template <class Format>
class ByteTile {
  static constexpr int kGroups = kBlock / Format::kGroup, kGroupSteps = Format::kGroup / 4;
  static constexpr int kLargest = std::max(Format::kOffset, (1 << Format::kBits) - 1 - Format::kOffset);
  static constexpr int kShortSteps =
      2 * kGroupSteps * 127 * kLargest < 1 << 15 ? kGroupSteps : kGroupSteps / 2;
  static_assert(2 * kShortSteps * 127 * kLargest < 1 << 15);

 public:
  struct Input {
    int8_t values[kBlock];
    float scale, scaled_sum;
    ShortStarts starts[kSteps / kShortSteps];

    explicit Input(const QuantisedBlock& block) : scale(block.scale), scaled_sum(scale * block.sum()) {
      std::memcpy(values, block.values, kBlock);
      for (int first = 0; Format::kOffset && first < kSteps; first += kShortSteps)
        starts[first / kShortSteps] = short_starts<kShortSteps>(values + 4 * first, Format::kOffset);
    }
  };

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    panel(a, x, rows, sums);
    panel(b, x, rows, sums + kPanel);
  }

 private:
  // Rows in a tile. Weights that fill 16 bits twice in a group need a second register for each dot.
  static constexpr int kMost = kShortSteps == kGroupSteps || kParts == 1 ? 4 : 2;

  struct Unpacked {
    Words values[kSteps][kParts];
    Floats scales[kGroups][kParts], minimums[kParts];
  };

  static GEMMA_INLINE void panel(Format block, const Input* x, int rows, float* sums) {
    Unpacked weights;
    GEMMA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      GEMMA_UNROLL
      for (int step = 0; step < kSteps; ++step)
        weights.values[step][part] = block.values(part * kLanes, step);
      GEMMA_UNROLL
      for (int i = 0; i < kGroups; ++i) weights.scales[i][part] = block.scale(part * kLanes, i);
      if constexpr (Format::kHasMinimums) weights.minimums[part] = block.minimum(part * kLanes);
    }
    in_memory(weights);
    if (rows == 1) return tile<1>(weights, x, sums);
    if (rows == 2) return tile<2>(weights, x, sums);
    many(weights, x, rows, sums);
  }

  // One copy for all panels and blocks, or they would overflow the cache of decoded instructions.
  static __attribute__((noinline)) void many(const Unpacked& weights, const Input* x, int rows, float* sums) {
    for_row_tiles<kMost>(rows, [&](auto count, int first) GEMMA_INLINE_LAMBDA {
      tile<count>(weights, x + first, sums + first * kPairSums);
    });
  }

  template <int kRows>
  static GEMMA_INLINE void tile(const Unpacked& weights, const Input* x, float* sums) {
    GEMMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Words dots[kRows * kParts];
      GEMMA_UNROLL
      for (int first = 0; first < kGroupSteps; first += kShortSteps) {
        Words shorts[kRows * kParts];
        multiply<kRows>(weights, x, group * kGroupSteps + first, shorts);
        GEMMA_UNROLL
        for (int i = 0; i < kRows * kParts; ++i)
          first == 0 ? void(dots[i] = widen(shorts[i])) : add32(dots[i], widen(shorts[i]));
      }
      GEMMA_UNROLL
      for (int i = 0; i < kRows * kParts; ++i) {
        const int row = i / kParts, part = i % kParts;
        float* to = sums + row * kPairSums + part * kLanes;
        Floats sum = add_scaled(read<Floats>(to), dots[i], weights.scales[group][part], x[row].scale);
        if constexpr (Format::kHasMinimums)
          sum = fma(weights.minimums[part], x[row].scaled_sum - Floats{}, sum);
        write(to, sum);
      }
    }
  }

  template <int kRows>
  static GEMMA_INLINE void multiply(const Unpacked& weights, const Input* x, int first, Words* shorts) {
    GEMMA_UNROLL
    for (int step = first; step < first + kShortSteps; ++step) {
      Words values[kParts];
      GEMMA_UNROLL
      for (int part = 0; part < kParts; ++part) values[part] = fetch(weights.values[step][part]);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Words four = splat(x[row].values + 4 * step);
        Words products[kParts];
        GEMMA_UNROLL
        for (int part = 0; part < kParts; ++part) products[part] = multiply_bytes(values[part], four);
        GEMMA_UNROLL
        for (int part = 0; part < kParts; ++part) {
          Words& sum = shorts[row * kParts + part];
          if (step > first) {
            add16(sum, products[part]);
          } else {
            sum = products[part];
            if (Format::kOffset) add16(sum, splat(x[row].starts + first / kShortSteps));
          }
        }
      }
    }
  }
};

// For weights of eight bits. The byte multiply-add saturates unless its unsigned operand is below 128, so
// that operand is |x|, and the sign of x goes over to the weight. Flipping a weight's bits gives -w - 1,
// which unlike -w always fits in a byte. What those -1s take away is known from x alone.
template <class Format>
class FlipTile : PrefetchingTile {
 public:
  struct Input {
    uint8_t magnitudes[kBlock];
    int8_t flips[kBlock];
    float scale;
    int32_t start;  // of every dot

    explicit Input(const QuantisedBlock& block) : scale(block.scale) {
      int32_t taken_away = 0;
      _Pragma("GCC unroll 1")  // or the compiler would unroll this loop in place of vectorising it
      for (int k = 0; k < kBlock; ++k) {
        flips[k] = block.values[k] < 0 ? -1 : 0;
        magnitudes[k] = (block.values[k] ^ flips[k]) - flips[k];
        taken_away += uint8_t(magnitudes[k] & flips[k]);
      }
      start = kRounderBits + taken_away;
    }
  };

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums,
                               int64_t ahead) const {
    if (rows == 1) return tile<1>(Prefetching{{a, b}, ahead}, x, sums);
    if (rows == 2) return tile<2>(Prefetching{{a, b}, ahead}, x, sums);
    for (Format block : {a, b}) prefetch<Format::kBytes / Format::kBlocks, kSecondLevel>(block.data, ahead);
    many(a, b, x, rows, sums);
  }

 private:
  static constexpr int kVecs = 2 * kParts;  // of both panels
  static constexpr int kMost = 8 / kVecs;   // rows in a tile

  // For weights that are used once.
  struct Packed {
    Format a, b;

    GEMMA_INLINE Format block(int vec) const { return vec < kParts ? a : b; }
    GEMMA_INLINE Words values(int step, int vec) const {
      return block(vec).values(vec % kParts * kLanes, step) ^ int32_t(0x80808080);  // which makes them signed
    }
    GEMMA_INLINE Floats scales(int vec) const { return block(vec).scale(vec % kParts * kLanes, 0); }
    GEMMA_INLINE Floats excesses(int vec) const { return scales(vec) * -kRounder; }
  };

  struct Prefetching : Packed {
    int64_t ahead;

    GEMMA_INLINE Words values(int step, int vec) const {
      if (vec % kParts == 0) prefetch_in_turn(this->block(vec), ahead, step);
      return Packed::values(step, vec);
    }
  };

  class Unpacked {
   public:
    GEMMA_INLINE explicit Unpacked(Packed packed) : packed_(packed) {
      GEMMA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        scales_[vec] = packed.scales(vec);
        excesses_[vec] = packed.excesses(vec);
        if constexpr (!kIsPlain) {
          GEMMA_UNROLL
          for (int step = 0; step < kSteps; ++step) values_[step][vec] = packed.values(step, vec);
        }
      }
    }

    // So that a tile loads what it needs as it goes. The compiler would load it all before the first, and
    // spill.
    GEMMA_INLINE void forget() {
      in_memory(scales_);
      in_memory(excesses_);
      if constexpr (!kIsPlain) in_memory(values_);
      asm volatile("" : "+r"(packed_.a.data), "+r"(packed_.b.data));
    }

    GEMMA_INLINE Words values(int step, int vec) const {
      return kIsPlain ? packed_.values(step, vec) : values_[step][vec];
    }
    GEMMA_INLINE Floats scales(int vec) const { return scales_[vec]; }
    GEMMA_INLINE Floats excesses(int vec) const { return excesses_[vec]; }

   private:
    static constexpr bool kIsPlain = Format::kBytes == kQ8;  // its bytes are of use as they are stored

    Packed packed_;
    Words values_[kSteps][kVecs];
    Floats scales_[kVecs], excesses_[kVecs];
  };

  // One copy for all panels, since four would overflow the cache of decoded instructions.
  static __attribute__((noinline)) void many(Format a, Format b, const Input* x, int rows, float* sums) {
    Unpacked weights(Packed{a, b});
    for (; rows >= kMost; rows -= kMost, x += kMost, sums += kMost * kPairSums) {
      weights.forget();
      tile<kMost>(weights, x, sums);
    }
    for (; rows > 0; --rows, ++x, sums += kPairSums) {
      weights.forget();
      tile<1>(weights, x, sums);
    }
  }

  // As in VnniTile, a dot that starts from kRounder's bits needs no conversion.
  template <int kRows, class Weights>
  static GEMMA_INLINE void tile(const Weights& weights, const Input* x, float* sums) {
    Words dots[kRows][kVecs];
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kVecs; ++i) dots[i / kVecs][i % kVecs] = splat(&x[i / kVecs].start);
    GEMMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      GEMMA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        const Words values = weights.values(step, vec);
        GEMMA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Words flipped = values ^ splat(x[row].flips + 4 * step);
          add32(dots[row][vec], widen(multiply_bytes(splat(x[row].magnitudes + 4 * step), flipped)));
        }
      }
    }
    GEMMA_UNROLL
    for (int i = 0; i < kRows * kVecs; ++i) {
      const int row = i / kVecs, vec = i % kVecs;
      const Floats scaled = fma(Floats(dots[row][vec]), weights.scales(vec), weights.excesses(vec));
      write(sums + i * kLanes, fma(scaled, x[row].scale - Floats{}, read<Floats>(sums + i * kLanes)));
    }
  }
};

}  // namespace gemma::isa

// How each precision's bytes become the values and scales that a tile multiplies. Written once, for any CPU.
//
// A format is one block of kBlock columns of a panel. Its methods give kLanes of the panel's rows, from
// `lane`:
//
//   values(lane, step)   four columns in each 32-bit lane, as unsigned bytes of kBits bits
//   scale(lane, group)   of each kGroup columns
//   minimum(lane)        if kHasMinimums
//
// and weight = (value - kOffset) * scale + minimum. kernels.h gives the order of the bytes.
#pragma once

#include "iq3_grid.h"
#include GEMMA_ISA_HEADER

namespace gemma {

template <Precision kPrecision, int kValueBits, int kValueOffset>
struct Stored {
  static constexpr int kBytes = kPrecision, kBlocks = stored_columns(kPrecision) / kBlock;
  static constexpr int kBits = kValueBits, kOffset = kValueOffset, kGroup = kBlock;
  static constexpr bool kHasMinimums = false;

  const uint8_t* data;
  int block;  // among the kBlocks that are stored together

  GEMMA_INLINE isa::Floats scale(int lane, int) const { return halves(0, lane); }

 protected:
  using Words = isa::Words;
  using Unsigned = uint32_t __attribute__((vector_size(sizeof(Words))));

  GEMMA_INLINE Words word(int index, int lane) const {
    return read<Words>(data + (index * kPanel + lane) * 4);
  }

  // `count` bits of each byte, moved from bit `from` to bit `to`.
  static GEMMA_INLINE Words bits(Words bytes, int from, int count, int to = 0) {
    return Words(Unsigned(bytes) >> from << to) & (((1 << count) - 1) << to) * 0x01010101;
  }

  // Of the block of 32 whose 16 bytes start at that word: the low nibbles are its first columns.
  GEMMA_INLINE Words nibbles(int first_word, int lane, int step) const {
    return bits(word(first_word + step % 4, lane), step / 4 * 4, 4);
  }

  // One of the int8 that start at that word.
  GEMMA_INLINE isa::Floats signed_byte(int first_word, int index, int lane) const {
    return floats(Words(Unsigned(word(first_word + index / 4, lane)) << (24 - index % 4 * 8)) >> 24);
  }

  // Counting from the end.
  GEMMA_INLINE isa::Floats halves(int index, int lane) const {
    return isa::from_half(reinterpret_cast<const uint16_t*>(data + kBytes) - (index + 1) * kPanel + lane);
  }

  static GEMMA_INLINE isa::Floats floats(Words integers) {
    return __builtin_convertvector(integers, isa::Floats);
  }
};

struct Q8 : Stored<kQ8, 8, 128> {
  GEMMA_INLINE Words values(int lane, int step) const { return word(step, lane) ^ int32_t(0x80808080); }
};

struct Q4 : Stored<kQ4, 4, 8> {
  GEMMA_INLINE Words values(int lane, int step) const { return bits(word(step / 2, lane), step % 2 * 4, 4); }
};

struct Q5 : Stored<kQ5_0, 5, 16> {
  GEMMA_INLINE Words values(int lane, int step) const {
    return nibbles(0, lane, step) | bits(word(4, lane), step, 1, 4);
  }
};

// Q4_1 and Q5_1, which have a float16 scale and a float16 minimum.
template <Precision kPrecision, int kBits>
struct WithPlainMinimum : Stored<kPrecision, kBits, 0> {
  static constexpr bool kHasMinimums = true;

  GEMMA_INLINE isa::Words values(int lane, int step) const {
    const isa::Words low = this->nibbles(0, lane, step);
    if constexpr (kBits == 4) return low;
    return low | this->bits(this->word(4, lane), step, 1, 4);
  }
  GEMMA_INLINE isa::Floats scale(int lane, int) const { return this->halves(1, lane); }
  GEMMA_INLINE isa::Floats minimum(int lane) const { return this->halves(0, lane); }
};

// In these three, a nibble chooses among sixteen levels. The tables have kOffset added.
struct MxFp4 : Stored<kMxFp4, 5, 12> {
  static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  GEMMA_INLINE Words values(int lane, int step) const {
    return isa::look_up(kLevels, nibbles(0, lane, step));
  }

  // 2^(exponent - 128), but for an exponent of 0, which blocks of zeros have.
  GEMMA_INLINE isa::Floats scale(int lane, int) const {
    return bit_cast<isa::Floats>(isa::from_bytes(data + kBytes - kPanel + lane) << 23) * 0.5f;
  }
};

constexpr uint8_t kIq4Levels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct Iq4NL : Stored<kIq4_NL, 8, 128> {
  GEMMA_INLINE Words values(int lane, int step) const {
    return isa::look_up(kIq4Levels, nibbles(4 * block, lane, step));
  }
  GEMMA_INLINE isa::Floats scale(int lane, int) const { return halves(1 - block, lane); }
};

struct Iq4XS : Stored<kIq4_XS, 8, 128> {
  GEMMA_INLINE Words values(int lane, int step) const {
    return isa::look_up(kIq4Levels, nibbles(4 * block, lane, step));
  }
  GEMMA_INLINE isa::Floats scale(int lane, int) const {
    return halves(0, lane) * signed_byte(32, block, lane);
  }
};

// Eight words of third bits, sixteen of pairs of bits, and four of scales.
struct Q3K : Stored<kQ3_K, 3, 4> {
  static constexpr int kGroup = 16;

  GEMMA_INLINE Words values(int lane, int step) const {
    return bits(word(8 + block / 4 * kSteps + step, lane), block % 4 * 2, 2) |
           bits(word(step, lane), block, 1, 2);
  }
  GEMMA_INLINE isa::Floats scale(int lane, int group) const {
    return halves(0, lane) * signed_byte(24, 2 * block + group, lane);
  }
};

// Each four columns are an entry of the grid. There are sixteen words of the entries' low bytes, two of their
// ninth bits, eight of signs and one of scales.
struct Iq3S : Stored<kIq3_S, 5, 15> {
  GEMMA_INLINE Words values(int lane, int step) const {
    const Words low = word(2 * block + step / 4, lane) >> step % 4 * 8 & 255;
    const Words ninth = word(16 + block / 4, lane) >> (block % 4 * 8 + step) & 1;
    const Words signs = bits(word(18 + block, lane), step, 1, 1);
    // For an odd m, 15 + m and 15 - m differ in all of bits 1 to 4.
    return isa::gather(kIq3Grid.data(), low | ninth << 8) ^ ((signs << 4) - signs);
  }
  GEMMA_INLINE isa::Floats scale(int lane, int) const {
    return halves(0, lane) * floats((word(26, lane) >> 4 * block & 15) << 1 | 1);
  }
};

// Three words hold six bits of scale and six of minimum for each of the eight blocks.
template <Precision kPrecision, int kBits>
struct WithMinimums : Stored<kPrecision, kBits, 0> {
  static constexpr bool kHasMinimums = true;

  GEMMA_INLINE isa::Floats scale(int lane, int) const { return this->halves(1, lane) * six_bits(0, lane); }
  GEMMA_INLINE isa::Floats minimum(int lane) const { return -this->halves(0, lane) * six_bits(1, lane); }

 private:
  GEMMA_INLINE isa::Floats six_bits(int which, int lane) const {
    const isa::Words own = this->word(which, lane) >> this->block % 4 * 8;
    if (this->block < 4) return this->floats(own & 63);
    return this->floats((this->word(2, lane) >> (this->block % 4 * 8 + 4 * which) & 15) | (own >> 2 & 48));
  }
};

struct Q4K : WithMinimums<kQ4_K, 4> {
  GEMMA_INLINE Words values(int lane, int step) const {
    return bits(word(3 + block / 2 * kSteps + step, lane), block % 2 * 4, 4);
  }
};

struct Q5K : WithMinimums<kQ5_K, 5> {
  GEMMA_INLINE Words values(int lane, int step) const {
    return bits(word(11 + block / 2 * kSteps + step, lane), block % 2 * 4, 4) |
           bits(word(3 + step, lane), block, 1, 4);
  }
};

struct Q6K : Stored<kQ6_K, 6, 32> {
  static constexpr int kGroup = 16;

  GEMMA_INLINE Words values(int lane, int step) const {
    const int half = block / 4, quarter = block % 4;
    return bits(word((2 * half + quarter % 2) * kSteps + step, lane), quarter / 2 * 4, 4) |
           bits(word(32 + half * kSteps + step, lane), 2 * quarter, 2, 4);
  }

  GEMMA_INLINE isa::Floats scale(int lane, int group) const {
    return halves(0, lane) * signed_byte(48, 2 * block + group, lane);
  }
};

// Calls visit(format) with an empty value of the type that reads this precision. bf16 and int8 have none.
template <class Visit>
GEMMA_INLINE void with_format(Precision precision, const Visit& visit) {
  switch (precision) {
    case kBf16:
    case kInt8:
      return;
    case kQ8:
      return visit(Q8{});
    case kQ4:
      return visit(Q4{});
    case kQ4_1:
      return visit(WithPlainMinimum<kQ4_1, 4>{});
    case kQ5_0:
      return visit(Q5{});
    case kQ5_1:
      return visit(WithPlainMinimum<kQ5_1, 5>{});
    case kMxFp4:
      return visit(MxFp4{});
    case kIq4_NL:
      return visit(Iq4NL{});
    case kIq4_XS:
      return visit(Iq4XS{});
    case kQ3_K:
      return visit(Q3K{});
    case kIq3_S:
      return visit(Iq3S{});
    case kQ4_K:
      return visit(Q4K{});
    case kQ5_K:
      return visit(Q5K{});
    case kQ6_K:
      return visit(Q6K{});
  }
}

template <class Format>
GEMMA_INLINE Format block_at(const uint8_t* stored, int block) {
  Format format;
  format.data = stored;
  format.block = block;
  return format;
}

}  // namespace gemma

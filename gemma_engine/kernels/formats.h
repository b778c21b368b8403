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
    return bits(word(step % 4, lane), step / 4 * 4, 4) | bits(word(4, lane), step, 1, 4);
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
    const int index = 2 * block + group;
    return halves(0, lane) *
           floats(Words(Unsigned(word(48 + index / 4, lane)) << (24 - index % 4 * 8)) >> 24);
  }
};

struct Bf16 {
  static constexpr int kBytes = kBf16, kBlocks = 1;
};

// Calls visit(format) with an empty value of the type that reads this precision.
template <class Visit>
GEMMA_INLINE void with_format(Precision precision, const Visit& visit) {
  switch (precision) {
    case kBf16:
      return visit(Bf16{});
    case kQ8:
      return visit(Q8{});
    case kQ4:
      return visit(Q4{});
    case kQ5_0:
      return visit(Q5{});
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

// Sixteen floats, in as many registers as the instruction set needs. The float kernels are written once,
// against this, and so add in the same order on every CPU.
#pragma once

#include <algorithm>
#include <limits>

#include GEMMA_ISA_HEADER

namespace gemma {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Vec {
  static constexpr int kSize = 16, kParts = kSize / isa::kLanes;
  using Floats = isa::Floats;
  using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));

  Floats parts[kParts];

  template <class Make>
  static GEMMA_INLINE Vec of(const Make& make_part) {
    Vec result;
    GEMMA_UNROLL
    for (int i = 0; i < kParts; ++i) result.parts[i] = make_part(i);
    return result;
  }

  static GEMMA_INLINE Vec all(float value) {
    return of([&](int) { return value - Floats{}; });
  }
  static GEMMA_INLINE Vec of_integers(const isa::Words* parts) {
    return of([&](int i) { return __builtin_convertvector(parts[i], Floats); });
  }
  static GEMMA_INLINE Vec load(const float* from) {
    return of([&](int i) { return read<Floats>(from + i * isa::kLanes); });
  }
  static GEMMA_INLINE Vec load(const uint16_t* float16) {
    return of([&](int i) { return isa::from_half(float16 + i * isa::kLanes); });
  }
  // The first or the second of each of sixteen pairs of bfloat16.
  static GEMMA_INLINE Vec load_bf16(const uint8_t* pairs, int which) {
    return of([&](int i) {
      const Words words = read<Words>(pairs + i * sizeof(Words));
      return bit_cast<Floats>(which == 0 ? words << 16 : words & 0xffff0000);
    });
  }

  GEMMA_INLINE void store(float* to) const {
    GEMMA_UNROLL
    for (int i = 0; i < kParts; ++i) write(to + i * isa::kLanes, parts[i]);
  }
  // Rounded to the nearest, which must fit.
  GEMMA_INLINE void store(int16_t* to) const {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Floats) / 2)));
    GEMMA_UNROLL
    for (int i = 0; i < kParts; ++i)
      write(to + i * isa::kLanes, __builtin_convertvector(bit_cast<Words>(parts[i] + kRounder), Shorts));
  }
};

#define GEMMA_ELEMENTWISE(name, expression)             \
  GEMMA_INLINE Vec name(Vec x, Vec y) {                 \
    return Vec::of([&](int i) {                         \
      const Vec::Floats a = x.parts[i], b = y.parts[i]; \
      return expression;                                \
    });                                                 \
  }
GEMMA_ELEMENTWISE(operator+, (a + b))
GEMMA_ELEMENTWISE(operator-, (a - b))
GEMMA_ELEMENTWISE(operator*, (a * b))
GEMMA_ELEMENTWISE(operator/, (a / b))
GEMMA_ELEMENTWISE(max, (isa::max(a, b)))  // both give b if either is NaN
GEMMA_ELEMENTWISE(min, (a < b ? a : b))
GEMMA_ELEMENTWISE(zero_if_less, (a < b ? Vec::Floats{} : a))
#undef GEMMA_ELEMENTWISE

GEMMA_INLINE Vec operator*(Vec x, float y) { return x * Vec::all(y); }

GEMMA_INLINE Vec abs(Vec x) {
  return Vec::of([&](int i) { return bit_cast<Vec::Floats>(bit_cast<Vec::Words>(x.parts[i]) & 0x7fffffff); });
}

// Lane i takes the value of lane i ^ kApart.
template <int kApart>
GEMMA_INLINE Vec swapped(Vec x) {
  return Vec::of([&](int i) GEMMA_INLINE_LAMBDA {
    const Vec::Floats from = x.parts[i ^ kApart / isa::kLanes];
    Vec::Floats to = {};
    GEMMA_UNROLL
    for (int lane = 0; lane < isa::kLanes; ++lane) to[lane] = from[lane ^ kApart % isa::kLanes];
    return to;
  });
}

GEMMA_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return Vec::of([&](int i) { return isa::fma(a.parts[i], b.parts[i], c.parts[i]); });
}

template <class Combine>
GEMMA_INLINE float reduce(Vec x, const Combine& combine) {
  using Four = float __attribute__((vector_size(16)));
  Four quarters[4];
  x.store(reinterpret_cast<float*>(quarters));
  const Four four = combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]));
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

GEMMA_INLINE float sum(Vec x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}
GEMMA_INLINE float largest(Vec x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// 2^n * e^r with |r| <= ln(2) / 2, within 3e-7. Exactly 0 below -88, which masks attention. NaN stays NaN.
GEMMA_INLINE Vec exp(Vec x) {
  x = min(Vec::all(88), max(Vec::all(-88), x));
  const Vec rounded = fma(x, Vec::all(1.44269504f), Vec::all(kRounder));
  const Vec n = rounded - Vec::all(kRounder);
  const Vec r = fma(n, Vec::all(-1.42860682e-6f), fma(n, Vec::all(-0.693145752f), x));  // ln(2), in two parts
  Vec series = Vec::all(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = fma(series, r, Vec::all(term));
  return series * Vec::of([&](int i) {
           return bit_cast<Vec::Floats>((bit_cast<Vec::Words>(rounded.parts[i]) + 127) << 23);
         });
}

// Sums that stay in registers: kRows rows of kVecs Vecs.
template <int kRows, int kVecs>
struct FloatTile {
  Vec sums[kRows][kVecs] = {};

  // `at(row, vec)` gives the address of one Vec.
  template <class At>
  GEMMA_INLINE void load(const At& at) {
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      GEMMA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) sums[row][vec] = Vec::load(at(row, vec));
    }
  }

  // Each row's sums += load(vec) * factors[row * stride].
  template <class Load>
  GEMMA_INLINE void add(const Load& load, const float* factors, int64_t stride) {
    Vec entries[kVecs];
    GEMMA_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) entries[vec] = load(vec);
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = Vec::all(factors[row * stride]);
      GEMMA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) sums[row][vec] = fma(entries[vec], factor, sums[row][vec]);
    }
  }

  template <class At>
  GEMMA_INLINE void store(const At& at) const {
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      GEMMA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) sums[row][vec].store(at(row, vec));
    }
  }
};

}  // namespace gemma

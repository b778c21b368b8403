// The arithmetic of attention: some queries that share a KV head, and one segment of its keys.
#pragma once

#include "pool.h"
#include "shorts.h"

namespace gemma {

constexpr int kSegmentPages = 8, kSegment = kSegmentPages * kPage;

// For x <= 0, within 3e-6, which is far less than the weights are rounded by. Exactly 1 at 0, and 0 below
// -127.
GEMMA_INLINE Vec exp2(Vec x) {
  x = max(Vec::all(-127), x);
  const Vec biased = x + Vec::all(kRounder + 127);  // whose low bits are a float's exponent
  const Vec r = x - (biased - Vec::all(kRounder + 127));
  const Vec square = r * r, low = fma(r, Vec::all(0.69312419f), Vec::all(1));
  const Vec high =
      fma(square, Vec::all(0.0095828733f), fma(r, Vec::all(0.055906481f), Vec::all(0.24024099f)));
  const Vec series = fma(square, high, low);
  return series *
         Vec::of([&](int i) { return bit_cast<Vec::Floats>(bit_cast<Vec::Words>(biased.parts[i]) << 23); });
}

// What the sums over earlier keys and over later ones are multiplied by, to bring them to one peak.
struct Fades {
  float earlier, later;

  GEMMA_INLINE Vec merge(Vec earlier_sums, Vec later_sums) const {
    return fma(earlier_sums, Vec::all(earlier), later_sums * later);
  }
};

struct Softmax {
  float peak, total;

  // One with no visible key has the lowest peak: its fade is exactly 0, and the other's exactly 1.
  GEMMA_INLINE Fades take_in(Softmax later) {
    const float fade = exp2(Vec::all(-std::abs(peak - later.peak))).parts[0][0];
    const Fades fades = later.peak > peak ? Fades{fade, 1} : Fades{1, fade};
    peak = std::max(peak, later.peak);
    total = total * fades.earlier + later.total * fades.later;
    return fades;
  }
};

// For each of some queries, a softmax over some of its keys, and the weighted sum of their values, which is
// not yet divided by the total.
struct Partials {
  float* data;
  int head_size;

  static int floats(int head_size) { return Vec::kSize + head_size; }

  Partials from(int64_t query) const { return {data + query * floats(head_size), head_size}; }
  Softmax& softmax(int query) const { return *reinterpret_cast<Softmax*>(from(query).data); }
  float* sums(int query) const { return from(query).data + Vec::kSize; }
};

// Consecutive tokens of one sequence, and all the query heads that share one of its KV heads.
struct Tile {
  const PagedCache& cache;
  Heads heads;
  Range rows;
  int kv_head;
  RowsOf<const int16_t> queries;
  const float* query_scales;

  // Writes the segment's partials, or merges them into those that are there.
  void attend(int segment, bool merges, Partials partials) const;
};

inline HeadPage find_page(const PagedCache& cache, Heads heads, int row, int index, int kv_head) {
  const int64_t page = cache.page_tables[cache.sequences[row]][index];
  return {cache.pages + (page * heads.kv + kv_head) * HeadPage::shorts(heads.size), heads.size};
}

}  // namespace gemma

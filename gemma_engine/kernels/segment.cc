#include "segment.h"

#include "scratch.h"

namespace gemma {
namespace {

static_assert(kPage == Vec::kSize);
static_assert(kSegmentPages <= kMostSquares);
static_assert((kWeightsTotal + kSegment) * int64_t{kLargestValue} < int64_t{1} << 31);

// The pages of one segment that a tile sees.
struct Segment {
  int first_page, count;
  HeadPage pages[kSegmentPages];
  // Pages lie far apart, where no hardware prefetcher follows. So for each square that a segment reads, it
  // fetches one of the next segment's. They go across the pages, since memory serves many streams faster than
  // one.
  HeadPage later[kSegmentPages];
};

// One query's weights in one segment.
struct Weighing {
  Softmax softmax;
  float scale;  // of the rounded weights
  Fades fades;
};

// Calls body(wide, first) over [0, vecs), with `wide` as many as a tile takes side by side, or else one.
template <class Body>
void for_columns(int vecs, const Body& body) {
  int first = 0;
  for (; first + isa::kTileVecs <= vecs; first += isa::kTileVecs)
    body(std::integral_constant<int, isa::kTileVecs>{}, first);
  for (; first < vecs; ++first) body(std::integral_constant<int, 1>{}, first);
}

Segment find_segment(const Tile& tile, int index) {
  const auto page = [&](int which) {
    return find_page(tile.cache, tile.heads, tile.rows.begin, which, tile.kv_head);
  };
  const int first_key = tile.cache.first_key(tile.cache.positions[tile.rows.begin]);
  const int last_page = tile.cache.last_keys[tile.rows.end - 1] / kPage;
  Segment segment;
  segment.first_page = std::max(index * kSegment, first_key) / kPage;
  segment.count = std::min((index + 1) * kSegmentPages, last_page + 1) - segment.first_page;
  for (int i = 0, own = segment.first_page; i < kSegmentPages; ++i, ++own) {
    segment.pages[i] = page(std::min(own, last_page));
    segment.later[i] = page(std::min(own + segment.count, last_page));
  }
  return segment;
}

void multiply_keys(const Tile& tile, const Segment& segment, Rows scores) {
  const int size = tile.heads.size;
  unsigned fetched = 0;
  for_columns(segment.count, [&](auto wide, int first_page) {
    for (int first = 0; first < size; first += kRunDimensions) {
      Squares<wide> keys;
      keys.depth = std::min(kRunDimensions, size - first) / Vec::kSize;
      for (int vec = 0; vec < wide; ++vec) {
        const HeadPage& page = segment.pages[first_page + vec];
        for (int square = 0; square < keys.depth; ++square) {
          keys.at[square][vec] = page.keys + first * kPage + square * kSquare;
          keys.later[square][vec] =
              segment.later[fetched % kSegmentPages].keys + fetched / kSegmentPages * kSquare;
          ++fetched;
        }
      }
      const auto take = [=](int query, int vec, Vec dots) GEMMA_INLINE_LAMBDA {
        float* to = scores[query] + (first_page + vec) * kPage;
        (first == 0 ? dots : Vec::load(to) + dots).store(to);
      };
      multiply({tile.queries.data + first, scores.count, size}, keys, take);
    }
  });
}

// From dots to scores, which are minus infinity for the keys that the query does not see. Gives the peak.
GEMMA_INLINE float scale_and_mask(const PagedCache& cache, const Segment& segment, int row, float scale,
                                  float* scores) {
  const int origin = segment.first_page * kPage, count = segment.count * kPage;
  const int begin = std::clamp(cache.first_key(cache.positions[row]) - origin, 0, count);
  const int end = std::clamp(cache.last_keys[row] + 1 - origin, 0, count);
  const Vec lowest = Vec::all(std::numeric_limits<float>::lowest());
  Vec peaks = lowest;
  for (int page = 0; page < segment.count; ++page) {
    const Vec scaled = Vec::load(scores + page * kPage) * Vec::load(segment.pages[page].key_scales()) * scale;
    scaled.store(scores + page * kPage);
    peaks = max(scaled, peaks);
  }
  if (end - begin < count) {
    std::fill(scores, scores + begin, -kInfinity);
    std::fill(scores + end, scores + count, -kInfinity);
    peaks = lowest;
    for (int i = 0; i < count; i += Vec::kSize) peaks = max(Vec::load(scores + i), peaks);
  }
  return largest(peaks);
}

// From scores to the weights of the values as they are stored: 2^(score - peak) times the value's scale.
GEMMA_INLINE void exponentiate(const Segment& segment, float* scores, Weighing& weighing) {
  const Vec peak = Vec::all(weighing.softmax.peak);
  Vec totals = Vec::all(0), weight_totals = totals, weight_peaks = totals;
  for (int page = 0; page < segment.count; ++page, scores += kPage) {
    const Vec shares = exp2(Vec::load(scores) - peak);
    const Vec weights = shares * Vec::load(segment.pages[page].value_scales());
    weights.store(scores);
    totals = totals + shares;
    weight_totals = weight_totals + weights;
    weight_peaks = max(weights, weight_peaks);
  }
  weighing.softmax.total = sum(totals);
  weighing.scale = std::max(largest(weight_peaks) / kLargestShort, sum(weight_totals) / kWeightsTotal);
}

void multiply_values(RowsOf<const int16_t> weights, const Segment& segment, const Weighing* weighings,
                     bool merges, Partials partials) {
  const Rows sums{partials.sums(0), weights.count, Partials::floats(partials.head_size)};
  for_columns(partials.head_size / Vec::kSize, [&](auto wide, int first_vec) {
    Squares<wide> values;
    values.depth = segment.count;
    for (int page = 0; page < segment.count; ++page) {
      for (int vec = 0; vec < wide; ++vec) {
        const int offset = (first_vec + vec) * kSquare;
        values.at[page][vec] = segment.pages[page].values() + offset;
        values.later[page][vec] = segment.later[page].values() + offset;
      }
    }
    multiply(weights, values, [=](int query, int vec, Vec dots) GEMMA_INLINE_LAMBDA {
      float* to = sums[query] + (first_vec + vec) * Vec::kSize;
      const Vec own = dots * weighings[query].scale;
      (merges ? weighings[query].fades.merge(Vec::load(to), own) : own).store(to);
    });
  });
}

}  // namespace

void Tile::attend(int index, bool merges, Partials partials) const {
  thread_local Scratch score_memory, weight_memory, weighing_memory;
  const int count = queries.count, group = count / rows.size();
  const Segment segment = find_segment(*this, index);
  const Rows scores = score_memory.rows(count, kSegment);
  const RowsOf<int16_t> weights = weight_memory.rows<int16_t>(count, kSegment);
  Weighing* weighings = weighing_memory.get<Weighing>(count);

  // Each query's work is a long chain. In short loops, the processor overlaps those of several.
  multiply_keys(*this, segment, scores);
  for (const HeadPage& page : segment.later) prefetch<64, kSecondLevel>(page.key_scales(), 0);
  for (int row = rows.begin, query = 0; query < count; ++row) {
    for (const int end = query + group; query < end; ++query)
      weighings[query].softmax.peak = scale_and_mask(cache, segment, row, query_scales[query], scores[query]);
  }
  for (int query = 0; query < count; ++query) exponentiate(segment, scores[query], weighings[query]);
  for (int query = 0; query < count; ++query) {
    Weighing& weighing = weighings[query];
    round_to_shorts(scores[query], segment.count * kPage, weighing.scale, weights[query]);
    if (merges) {
      weighing.fades = partials.softmax(query).take_in(weighing.softmax);
    } else {
      partials.softmax(query) = weighing.softmax;
    }
  }
  multiply_values(weights, segment, weighings, merges, partials);
  for (const HeadPage& page : segment.later) prefetch<64, kSecondLevel>(page.value_scales(), 0);
}

}  // namespace gemma

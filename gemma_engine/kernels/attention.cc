// Paged attention over a flat list of rows, each of which sees one run of keys.
//
// Keys are cut into segments at fixed positions. Each segment gives a partial softmax, and a query merges
// its partials in order. So it makes no difference whether one thread computes them all or many share
// them, nor which other queries are in the tile: a masked key adds an exact zero.
#include <vector>

#include "pool.h"
#include "scratch.h"
#include "shorts.h"

namespace gemma {
namespace {

static_assert(kPage == Vec::kSize);
constexpr int kSegmentPages = 8, kSegment = kSegmentPages * kPage;
constexpr int kTileQueries = 96;
constexpr size_t kWaveBytes = 16 << 20;  // of partials that wait to be merged
static_assert(kSegmentPages <= kMostSquares);
static_assert((kWeightsTotal + kSegment) * int64_t{kLargestValue} < int64_t{1} << 31);

constexpr float kLog2E = 1.44269504f;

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

// Consecutive tokens of one sequence, and all the query heads that share one of its KV heads.
struct Tile {
  int first_row, rows, kv_head;
  int first_segment, segments;
};

// The pages of one segment that a tile sees.
struct Segment {
  int first_page, count;
  HeadPage pages[kSegmentPages];
  // Pages lie far apart, where no hardware prefetcher follows. So for each square that a segment reads, it
  // fetches one of the next segment's. They go across the pages, since memory serves many streams faster than
  // one.
  HeadPage later[kSegmentPages];
};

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

// A softmax over some of a query's keys, and the weighted sum of their values, not yet divided by its total.
struct alignas(64) Partial {
  Softmax softmax;

  float* values() { return reinterpret_cast<float*>(this + 1); }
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

class Attention {
 public:
  Attention(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out)
      : qkv_(qkv),
        out_(out),
        heads_(heads),
        cache_(cache),
        scale_(scale * kLog2E),
        group_(heads.queries / heads.kv) {
    thread_local Scratch query_memory, scale_memory;
    const int count = out.count * heads.queries;
    queries_ = {query_memory.get<int16_t>(size_t(count) * heads.size), count, heads.size};
    query_scales_ = scale_memory.get<float>(count);
  }

  void run() const {
    parallel_for(qkv_.count, [&](int row) {
      if (row < out_.count) round_queries(row);
      if (qkv_.width > out_.width) store(row);
    });
    const std::vector<Tile> tiles = make_tiles();
    if (threads() > 1 && tiles.size() < size_t(4 * threads())) {
      attend_by_segment(tiles);
    } else {
      parallel_for(tiles.size(), [&](int index) { attend_tile(tiles[index]); });
    }
  }

 private:
  int queries(const Tile& tile) const { return tile.rows * group_; }
  int partial_lines() const { return 1 + heads_.size / Vec::kSize; }
  Partial* nth(Partial* partials, size_t index) const { return partials + index * partial_lines(); }

  // They are sorted by KV head, so that a tile's lie together.
  int first_query(int kv_head, int row) const { return (kv_head * out_.count + row) * group_; }

  HeadPage page(int row, int index, int kv_head) const {
    const int64_t page = cache_.page_tables[cache_.sequences[row]][index];
    return {cache_.pages + (page * heads_.kv + kv_head) * HeadPage::shorts(heads_.size), heads_.size};
  }

  void round_queries(int row) const {
    for (int head = 0; head < heads_.queries; ++head) {
      const int query = first_query(head / group_, row) + head % group_;
      const float* from = qkv_[row] + head * heads_.size;
      query_scales_[query] = round_for_scores(from, heads_.size, queries_[query]) * scale_;
    }
  }

  void store(int row) const {
    thread_local Scratch memory;
    const int position = cache_.positions[row];
    for (int head = 0; head < heads_.kv; ++head) {
      const float* key = qkv_[row] + (heads_.queries + head) * heads_.size;
      const float* value = key + heads_.kv * heads_.size;
      page(row, position / kPage, head).store(position % kPage, key, value, memory.get<int16_t>(heads_.size));
    }
  }

  std::vector<Tile> make_tiles() const {
    const int32_t *sequences = cache_.sequences, *positions = cache_.positions;
    std::vector<Tile> tiles;
    for (int head = 0; head < heads_.kv; ++head) {
      for (int first = 0, end; first < out_.count; first = end) {
        for (end = first + 1; end < out_.count && (end + 1 - first) * group_ <= kTileQueries; ++end) {
          if (sequences[end] != sequences[first] || positions[end] != positions[end - 1] + 1) break;
        }
        const int first_segment = cache_.first_key(positions[first]) / kSegment;
        tiles.push_back({first, end - first, head, first_segment,
                         cache_.last_keys[end - 1] / kSegment + 1 - first_segment});
      }
    }
    return tiles;
  }

  void attend_tile(const Tile& tile) const {
    thread_local Scratch memory;
    Partial* merged = memory.get<Partial>(queries(tile) * partial_lines());
    for (int segment = 0; segment < tile.segments; ++segment)
      attend_segment(tile, tile.first_segment + segment, segment > 0, merged);
    for (int query = 0; query < queries(tile); ++query) finish(tile, query, *nth(merged, query));
  }

  // For a few long sequences, which would leave most threads without a tile. The segments go in waves, so
  // that their partials take bounded memory however long the context.
  void attend_by_segment(const std::vector<Tile>& tiles) const {
    std::vector<int> first_partial;
    std::vector<std::pair<int, int>> all_queries;  // (tile, query)
    int most_segments = 0;
    for (const Tile& tile : tiles) {
      first_partial.push_back(all_queries.size());
      for (int query = 0; query < queries(tile); ++query)
        all_queries.emplace_back(first_partial.size() - 1, query);
      most_segments = std::max(most_segments, tile.segments);
    }
    const size_t count = all_queries.size(), bytes = count * partial_lines() * sizeof(Partial);
    if (count == 0) return;
    const int wave =
        std::min<size_t>(most_segments, std::max<size_t>(threads() / tiles.size() + 1, kWaveBytes / bytes));
    thread_local Scratch memory;
    Partial* merged = memory.get<Partial>((1 + wave) * count * partial_lines());
    // A tile's first segment goes straight to where the others are merged.
    const auto place = [&](int segment, int query) {
      return nth(merged, (segment ? 1 + segment % wave : 0) * count + query);
    };

    for (int first = 0; first < most_segments; first += wave) {
      std::vector<std::pair<int, int>> pieces;  // (tile, segment)
      for (size_t tile = 0; tile < tiles.size(); ++tile) {
        for (int i = first; i < std::min(first + wave, tiles[tile].segments); ++i)
          pieces.emplace_back(tile, i);
      }
      parallel_for(pieces.size(), [&](int index) {
        const auto [which, segment] = pieces[index];
        const Tile& tile = tiles[which];
        attend_segment(tile, tile.first_segment + segment, false, place(segment, first_partial[which]));
      });
      parallel_for(count, [&](int index) {
        const Tile& tile = tiles[all_queries[index].first];
        for (int segment = std::max(1, first); segment < std::min(first + wave, tile.segments); ++segment) {
          merge(*place(0, index), *place(segment, index));
        }
        if (first + wave >= most_segments) finish(tile, all_queries[index].second, *place(0, index));
      });
    }
  }

  // Writes the segment's partials, or merges them into those that are there.
  void attend_segment(const Tile& tile, int index, bool merges, Partial* partials) const {
    thread_local Scratch score_memory, weight_memory, weighing_memory;
    const int count = queries(tile);
    const Segment segment = find_segment(tile, index);
    const Rows scores{score_memory.get<float>(count * kSegment), count, kSegment};
    const RowsOf<int16_t> weights{weight_memory.get<int16_t>(count * kSegment), count, kSegment};
    Weighing* weighings = weighing_memory.get<Weighing>(count);

    // Each query's work is a long chain. In short loops, the processor overlaps those of several.
    multiply_keys(tile, segment, scores);
    for (const HeadPage& page : segment.later) prefetch<64, kSecondLevel>(page.key_scales(), 0);
    const float* scales = query_scales_ + first_query(tile.kv_head, tile.first_row);
    for (int row = tile.first_row, query = 0; query < count; ++row) {
      for (const int end = query + group_; query < end; ++query)
        weighings[query].softmax.peak = scale_and_mask(segment, row, scales[query], scores[query]);
    }
    for (int query = 0; query < count; ++query) exponentiate(segment, scores[query], weighings[query]);
    for (int query = 0; query < count; ++query) {
      Weighing& weighing = weighings[query];
      Softmax& softmax = nth(partials, query)->softmax;
      round_to_shorts(scores[query], segment.count * kPage, weighing.scale, weights[query]);
      if (merges) {
        weighing.fades = softmax.take_in(weighing.softmax);
      } else {
        softmax = weighing.softmax;
      }
    }
    multiply_values(weights, segment, weighings, merges, partials);
    for (const HeadPage& page : segment.later) prefetch<64, kSecondLevel>(page.value_scales(), 0);
  }

  Segment find_segment(const Tile& tile, int index) const {
    const int first_key = cache_.first_key(cache_.positions[tile.first_row]);
    const int last_page = cache_.last_keys[tile.first_row + tile.rows - 1] / kPage;
    Segment segment;
    segment.first_page = std::max(index * kSegment, first_key) / kPage;
    segment.count = std::min((index + 1) * kSegmentPages, last_page + 1) - segment.first_page;
    for (int i = 0, own = segment.first_page; i < kSegmentPages; ++i, ++own) {
      segment.pages[i] = page(tile.first_row, std::min(own, last_page), tile.kv_head);
      segment.later[i] = page(tile.first_row, std::min(own + segment.count, last_page), tile.kv_head);
    }
    return segment;
  }

  void multiply_keys(const Tile& tile, const Segment& segment, Rows scores) const {
    const int16_t* own_queries = queries_[first_query(tile.kv_head, tile.first_row)];
    unsigned fetched = 0;
    for_columns(segment.count, [&](auto wide, int first_page) {
      for (int first = 0; first < heads_.size; first += kRunDimensions) {
        Squares<wide> keys;
        keys.depth = std::min(kRunDimensions, heads_.size - first) / Vec::kSize;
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
        multiply({own_queries + first, scores.count, heads_.size}, keys, take);
      }
    });
  }

  // From dots to scores, which are minus infinity for the keys that the query does not see. Gives the peak.
  GEMMA_INLINE float scale_and_mask(const Segment& segment, int row, float scale, float* scores) const {
    const int origin = segment.first_page * kPage, count = segment.count * kPage;
    const int begin = std::clamp(cache_.first_key(cache_.positions[row]) - origin, 0, count);
    const int end = std::clamp(cache_.last_keys[row] + 1 - origin, 0, count);
    const Vec lowest = Vec::all(std::numeric_limits<float>::lowest());
    Vec peaks = lowest;
    for (int page = 0; page < segment.count; ++page) {
      const Vec scaled =
          Vec::load(scores + page * kPage) * Vec::load(segment.pages[page].key_scales()) * scale;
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
  static GEMMA_INLINE void exponentiate(const Segment& segment, float* scores, Weighing& weighing) {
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
                       bool merges, Partial* partials) const {
    const Rows sums{partials->values(), weights.count, partial_lines() * Vec::kSize};
    for_columns(heads_.size / Vec::kSize, [&](auto wide, int first_vec) {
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

  void merge(Partial& earlier, Partial& later) const {
    const Fades fades = earlier.softmax.take_in(later.softmax);
    for (int i = 0; i < heads_.size; i += Vec::kSize)
      fades.merge(Vec::load(earlier.values() + i), Vec::load(later.values() + i)).store(earlier.values() + i);
  }

  void finish(const Tile& tile, int query, Partial& partial) const {
    float* to =
        out_[tile.first_row + query / group_] + (tile.kv_head * group_ + query % group_) * heads_.size;
    const float inverse = 1 / partial.softmax.total;
    for (int i = 0; i < heads_.size; i += Vec::kSize)
      (Vec::load(partial.values() + i) * inverse).store(to + i);
  }

  ConstRows qkv_;
  Rows out_;
  Heads heads_;
  PagedCache cache_;
  float scale_;  // which makes scores powers of 2
  int group_;    // query heads for each KV head
  RowsOf<int16_t> queries_;
  float* query_scales_;
};

}  // namespace

void attend(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out) {
  Attention(qkv, heads, cache, scale, out).run();
}

}  // namespace gemma

// Paged attention over a flat list of rows, each of which sees one run of keys.
//
// Keys are cut into segments at fixed positions. Each segment gives a partial softmax, and a query merges
// its partials in order. So it makes no difference whether one thread computes them all or many share
// them, nor which other queries are in the tile: a masked key adds an exact zero.
//
// Within a page, keys are stored as [dimension][token] and values as [dimension / 16][token][16], which
// makes both products a run of Vecs, each times one number for every query.
#include <cmath>
#include <tuple>
#include <vector>

#include "pool.h"
#include "scratch.h"
#include "vec.h"

namespace gemma {
namespace {

static_assert(kPage == Vec::kSize);
constexpr int kSegmentPages = 8, kSegment = kSegmentPages * kPage;
constexpr int kTileQueries = 96;
constexpr size_t kWaveBytes = 16 << 20;  // of partials that wait to be merged
constexpr uint16_t kHalfExponent = 0x7c00, kHalfNan = 0x7e00;

bool is_finite(uint16_t half) { return (half & kHalfExponent) != kHalfExponent; }

// Consecutive tokens of one sequence, and all the query heads that share one of its KV heads.
struct Tile {
  int first_row, rows, kv_head;
  int first_segment, segments;
};

// A softmax over some of a query's keys: the weighted sum of their values, not yet divided by `total`.
struct alignas(64) Partial {
  float peak, total;

  float* values() { return reinterpret_cast<float*>(this + 1); }
};

constexpr int kVecs = isa::kTileVecs;

// A [runs * depth][16 * kVecs] matrix, of which each 16 columns of each run are one stretch of memory.
template <class Element>
struct Stretches {
  int runs, depth;
  const Element* starts[kSegmentPages][kVecs];
  const uint16_t* later[kSegmentPages][kVecs];  // as many stretches that will be read next, to prefetch
};

template <int kRows, int kWide, class Element>
__attribute__((noinline)) void multiply_rows(ConstRows x, const Stretches<Element>& matrix, Rows out) {
  FloatTile<kRows, kWide> tile;
  for (int run = 0; run < matrix.runs; ++run) {
    for (int k = 0; k < matrix.depth; ++k) {
      const auto load = [&](int vec) GEMMA_INLINE_LAMBDA {
        if constexpr (sizeof(Element) == 2) prefetch<32>(matrix.later[run][vec] + k * Vec::kSize, 0);
        return Vec::load(matrix.starts[run][vec] + k * Vec::kSize);
      };
      tile.add(load, x.data + run * matrix.depth + k, x.width);
    }
  }
  tile.store([&](int row, int vec) { return out[row] + vec * Vec::kSize; });
}

// The first 16 * kWide floats of each row of `out` become that row of `x` times the matrix.
template <int kWide>
void multiply_columns(ConstRows x, const Stretches<uint16_t>& matrix, Rows out) {
  constexpr int kRows = std::min(8, isa::kTileSums / kWide);
  auto with = [&](const auto& stretches) {
    for_row_tiles<kRows>(x.count, [&](auto rows, int first) {
      multiply_rows<rows, kWide>({x[first], rows, x.width}, stretches, {out[first], rows, out.width});
    });
  };
  if (x.count <= 2 * kRows) return with(matrix);

  // Many queries repay a float32 copy, which is also free of the cache conflicts between aligned pages.
  thread_local Scratch memory;
  const int length = matrix.depth * Vec::kSize;
  float* to = memory.get<float>(matrix.runs * kWide * length);
  Stretches<float> copy{matrix.runs, matrix.depth, {}, {}};
  for (int run = 0; run < matrix.runs; ++run) {
    for (int vec = 0; vec < kWide; ++vec, to += length) {
      for (int i = 0; i < length; i += Vec::kSize) {
        prefetch<32>(matrix.later[run][vec] + i, 0);
        Vec::load(matrix.starts[run][vec] + i).store(to + i);
      }
      copy.starts[run][vec] = to;
    }
  }
  with(copy);
}

// The same for a matrix of any width, whose stretches and later ones `locate(run, vec)` gives.
template <class Locate>
void multiply(ConstRows x, int runs, int depth, int vecs, const Locate& locate, Rows out) {
  for (int first = 0, wide; first < vecs; first += wide, out.data += wide * Vec::kSize) {
    wide = vecs - first >= kVecs ? kVecs : 1;
    Stretches<uint16_t> matrix{runs, depth, {}, {}};
    for (int run = 0; run < runs; ++run) {
      for (int vec = 0; vec < wide; ++vec) {
        std::tie(matrix.starts[run][vec], matrix.later[run][vec]) = locate(run, first + vec);
      }
    }
    (wide == 1 ? multiply_columns<1> : multiply_columns<kVecs>)(x, matrix, out);
  }
}

class Attention {
 public:
  Attention(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out)
      : qkv_(qkv), out_(out), heads_(heads), cache_(cache), scale_(scale), group_(heads.queries / heads.kv) {}

  void run() const {
    if (qkv_.width > out_.width) parallel_for(qkv_.count, [&](int row) { store(row); });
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

  uint16_t* keys(int row, int page_index, int kv_head) const {
    const int64_t page = cache_.page_tables[cache_.sequences[row]][page_index];
    return cache_.pages + (page * heads_.kv + kv_head) * 2 * kPage * heads_.size;
  }

  void store(int row) const {
    const int position = cache_.positions[row], token = position % kPage;
    for (int head = 0; head < heads_.kv; ++head) {
      const float* key = qkv_[row] + (heads_.queries + head) * heads_.size;
      const float* value = key + heads_.kv * heads_.size;
      uint16_t* page_keys = keys(row, position / kPage, head);
      uint16_t* page_values = page_keys + kPage * heads_.size;
      bool overflows = false;
      for (int i = 0; i < heads_.size; i += Vec::kSize) {
        uint16_t key_halves[Vec::kSize], *value_halves = page_values + i * kPage + token * Vec::kSize;
        Vec::load(key + i).store(key_halves);
        Vec::load(value + i).store(value_halves);
        for (int lane = 0; lane < Vec::kSize; ++lane) {
          page_keys[(i + lane) * kPage + token] = key_halves[lane];
          overflows |= !is_finite(key_halves[lane]) || !is_finite(value_halves[lane]);
          // A masked value is multiplied by zero, so none may be infinite or NaN, even in a reused page.
          if (!is_finite(value_halves[lane])) value_halves[lane] = 0;
        }
      }
      if (overflows) page_keys[token] = kHalfNan;  // which fails whoever attends to it, and nobody else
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
    Partial* merged = memory.get<Partial>(2 * queries(tile) * partial_lines());
    Partial* next = nth(merged, queries(tile));
    const float* scaled = gather_queries(tile);
    attend_segment(tile, scaled, tile.first_segment, merged);
    for (int segment = 1; segment < tile.segments; ++segment) {
      attend_segment(tile, scaled, tile.first_segment + segment, next);
      for (int query = 0; query < queries(tile); ++query) merge(*nth(merged, query), *nth(next, query));
    }
    for (int query = 0; query < queries(tile); ++query) finish(tile, query, *nth(merged, query));
  }

  // For a few long sequences, which would leave most threads without a tile. The segments go in waves, so
  // that their partials take bounded memory however long the context.
  void attend_by_segment(const std::vector<Tile>& tiles) const {
    std::vector<int> first_query;
    std::vector<std::pair<int, int>> all_queries;  // (tile, query)
    int most_segments = 0;
    for (const Tile& tile : tiles) {
      first_query.push_back(all_queries.size());
      for (int query = 0; query < queries(tile); ++query)
        all_queries.emplace_back(first_query.size() - 1, query);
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
        attend_segment(tile, gather_queries(tile), tile.first_segment + segment,
                       place(segment, first_query[which]));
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

  const float* gather_queries(const Tile& tile) const {
    thread_local Scratch memory;
    const int width = group_ * heads_.size;
    float* scaled = memory.get<float>(tile.rows * width);
    for (int row = 0; row < tile.rows; ++row) {
      const float* from = qkv_[tile.first_row + row] + tile.kv_head * width;
      for (int i = 0; i < width; i += Vec::kSize)
        (Vec::load(from + i) * scale_).store(scaled + row * width + i);
    }
    return scaled;
  }

  void attend_segment(const Tile& tile, const float* scaled, int segment, Partial* partials) const {
    const int size = heads_.size, first_position = cache_.positions[tile.first_row];
    const int first_page = std::max(segment * kSegment, cache_.first_key(first_position)) / kPage;
    const int last_page = cache_.last_keys[tile.first_row + tile.rows - 1] / kPage;
    const int pages = std::min((segment + 1) * kSegmentPages, last_page + 1) - first_page;
    // Pages lie far apart, where no hardware prefetcher follows. So reading the keys fetches the values, and
    // reading those fetches the keys of the next segment.
    const uint16_t *page_keys[kSegmentPages], *next_keys[kSegmentPages];
    for (int page = 0; page < pages; ++page) {
      page_keys[page] = keys(tile.first_row, first_page + page, tile.kv_head);
      next_keys[page] = keys(tile.first_row, std::min(first_page + pages + page, last_page), tile.kv_head);
    }
    const auto locate_keys = [&](int, int page) {
      return std::pair(page_keys[page], page_keys[page] + size * kPage);
    };
    const auto locate_values = [&](int page, int vec) {
      const int offset = vec * Vec::kSize * kPage;
      return std::pair(page_keys[page] + size * kPage + offset, next_keys[page] + offset);
    };

    thread_local Scratch memory;
    float* scores = memory.get<float>(queries(tile) * kSegment);
    multiply({scaled, queries(tile), size}, 1, size, pages, locate_keys, {scores, queries(tile), kSegment});

    for (int query = 0; query < queries(tile); ++query) {
      const int position = first_position + query / group_, origin = first_page * kPage;
      exponentiate(scores + query * kSegment, pages * kPage, cache_.first_key(position) - origin,
                   cache_.last_keys[tile.first_row + query / group_] + 1 - origin, *nth(partials, query));
    }

    multiply({scores, queries(tile), kSegment}, pages, kPage, size / Vec::kSize, locate_values,
             {partials->values(), queries(tile), partial_lines() * Vec::kSize});
  }

  // Turns scores into weights: exp(score - peak) within [begin, end), and zero outside.
  static void exponentiate(float* scores, int count, int begin, int end, Partial& partial) {
    begin = std::clamp(begin, 0, count);
    end = std::clamp(end, 0, count);
    std::fill(scores, scores + begin, -kInfinity);
    std::fill(scores + end, scores + count, -kInfinity);
    Vec peaks = Vec::all(std::numeric_limits<float>::lowest()), totals = Vec::all(0);
    for (int i = 0; i < count; i += Vec::kSize) peaks = max(Vec::load(scores + i), peaks);
    partial.peak = largest(peaks);
    for (int i = 0; i < count; i += Vec::kSize) {
      const Vec weights = exp(Vec::load(scores + i) - Vec::all(partial.peak));
      weights.store(scores + i);
      totals = totals + weights;
    }
    partial.total = sum(totals);
  }

  // A partial with no visible key has the lowest peak: its factor is exactly 0, and the other's exactly 1.
  void merge(Partial& a, Partial& b) const {
    const float peak = std::max(a.peak, b.peak);
    const Vec a_factor = exp(Vec::all(a.peak - peak)), b_factor = exp(Vec::all(b.peak - peak));
    for (int i = 0; i < heads_.size; i += Vec::kSize) {
      fma(Vec::load(a.values() + i), a_factor, Vec::load(b.values() + i) * b_factor).store(a.values() + i);
    }
    a.total = a.total * a_factor.parts[0][0] + b.total * b_factor.parts[0][0];
    a.peak = peak;
  }

  void finish(const Tile& tile, int query, Partial& partial) const {
    float* to =
        out_[tile.first_row + query / group_] + (tile.kv_head * group_ + query % group_) * heads_.size;
    const float inverse = 1 / partial.total;
    for (int i = 0; i < heads_.size; i += Vec::kSize)
      (Vec::load(partial.values() + i) * inverse).store(to + i);
  }

  ConstRows qkv_;
  Rows out_;
  Heads heads_;
  PagedCache cache_;
  float scale_;
  int group_;  // query heads for each KV head
};

}  // namespace

void attend(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out) {
  Attention(qkv, heads, cache, scale, out).run();
}

}  // namespace gemma

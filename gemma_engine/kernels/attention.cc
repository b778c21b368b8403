// Paged, causal, optionally windowed attention over a flat list of rows.
//
// Keys are cut into segments at fixed positions. Each segment gives a partial softmax, and a query merges
// its partials in order. So it makes no difference whether one thread computes them all or many share
// them, nor which other queries are in the tile: a masked key adds an exact zero.
//
// Within a page, keys are stored as [dimension][token] and values as [dimension / 16][token][16], which
// makes both products a run of Vecs, each times one number for every query.
#include <cmath>
#include <vector>

#include "pool.h"
#include "scratch.h"
#include "vec.h"

namespace gemma {
namespace {

static_assert(kPage == Vec::kSize);
constexpr int kSegmentPages = 8, kSegment = kSegmentPages * kPage;
constexpr int kTileQueries = 48;
constexpr size_t kMostSplitBytes = 64 << 20;
constexpr float kLargestHalf = 65504;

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

// A [count * depth][16] matrix that lies in `count` runs of memory.
template <class Element>
struct Runs {
  const Element* const* starts;
  int count, offset, depth;
};

template <int kRows, class Element>
__attribute__((noinline)) void multiply_rows(ConstRows x, Runs<Element> matrix, Rows out) {
  Vec sums[kRows] = {};
  const float* factors = x.data;
  for (int run = 0; run < matrix.count; ++run) {
    const Element* from = matrix.starts[run] + matrix.offset;
    for (const float* end = factors + matrix.depth; factors < end; ++factors, from += Vec::kSize) {
      if constexpr (sizeof(Element) == 2) prefetch<32>(from, 1024);
      const Vec entries = Vec::load(from);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        sums[row] = fma(entries, Vec::all(factors[int64_t{row} * x.width]), sums[row]);
    }
  }
  GEMMA_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row].store(out[row]);
}

// The first 16 floats of each row of `out` become that row of `x` times the matrix.
void multiply(ConstRows x, Runs<uint16_t> matrix, Rows out) {
  auto with = [&](auto runs) {
    for_row_tiles(x.count, [&](auto rows, int first) {
      multiply_rows<rows>({x[first], rows, x.width}, runs, {out[first], rows, out.width});
    });
  };
  if (x.count <= 2 * isa::kTileRows) return with(matrix);

  // Many queries repay a float32 copy, which is also free of the cache conflicts between aligned pages.
  thread_local Scratch memory;
  float* floats = memory.get<float>(matrix.count * matrix.depth * Vec::kSize);
  for (int run = 0; run < matrix.count; ++run) {
    const uint16_t* from = matrix.starts[run] + matrix.offset;
    float* to = floats + run * matrix.depth * Vec::kSize;
    for (int i = 0; i < matrix.depth * Vec::kSize; i += Vec::kSize) Vec::load(from + i).store(to + i);
  }
  with(Runs<float>{&floats, 1, 0, matrix.count * matrix.depth});
}

class Attention {
 public:
  Attention(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out)
      : qkv_(qkv), out_(out), heads_(heads), cache_(cache), scale_(scale), group_(heads.queries / heads.kv) {}

  void run() const {
    parallel_for(qkv_.count, [&](int row) { store(row); });
    const std::vector<Tile> tiles = make_tiles();
    size_t partials = 0;
    for (const Tile& tile : tiles) partials += size_t(tile.segments) * queries(tile);
    const bool few_tiles = threads() > 1 && tiles.size() < size_t(4 * threads());
    if (few_tiles && partials * partial_lines() * sizeof(Partial) <= kMostSplitBytes) {
      attend_by_segment(tiles, partials);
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
      for (int i = 0; i < heads_.size; i += Vec::kSize) {
        uint16_t halves[Vec::kSize];
        Vec::load(key + i).store(halves);
        for (int lane = 0; lane < Vec::kSize; ++lane) page_keys[(i + lane) * kPage + token] = halves[lane];
        // A masked value is multiplied by zero, so none may be infinite or NaN, even in a reused page.
        const Vec finite = min(max(Vec::load(value + i), Vec::all(-kLargestHalf)), Vec::all(kLargestHalf));
        finite.store(page_values + i * kPage + token * Vec::kSize);
      }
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
        tiles.push_back(
            {first, end - first, head, first_segment, positions[end - 1] / kSegment + 1 - first_segment});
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
      merge(tile, merged, next);
    }
    finish(tile, merged);
  }

  // For a few long sequences, which would leave most threads without a tile.
  void attend_by_segment(const std::vector<Tile>& tiles, size_t partials) const {
    struct Piece {
      const Tile* tile;
      int segment;
      Partial* partials;
    };
    thread_local Scratch memory;
    Partial* unused = memory.get<Partial>(partials * partial_lines());
    std::vector<Piece> pieces;
    std::vector<Partial*> merged;
    for (const Tile& tile : tiles) {
      merged.push_back(unused);
      for (int segment = 0; segment < tile.segments; ++segment, unused = nth(unused, queries(tile))) {
        pieces.push_back({&tile, tile.first_segment + segment, unused});
      }
    }
    parallel_for(pieces.size(), [&](int index) {
      const Piece& piece = pieces[index];
      attend_segment(*piece.tile, gather_queries(*piece.tile), piece.segment, piece.partials);
    });
    parallel_for(tiles.size(), [&](int index) {
      const Tile& tile = tiles[index];
      for (int segment = 1; segment < tile.segments; ++segment) {
        merge(tile, merged[index], nth(merged[index], size_t(segment) * queries(tile)));
      }
      finish(tile, merged[index]);
    });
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
    const int end_page =
        std::min((segment + 1) * kSegmentPages, (first_position + tile.rows - 1) / kPage + 1);
    const int pages = end_page - first_page;
    const uint16_t* page_keys[kSegmentPages];
    for (int page = 0; page < pages; ++page)
      page_keys[page] = keys(tile.first_row, first_page + page, tile.kv_head);

    thread_local Scratch memory;
    float* scores = memory.get<float>(queries(tile) * kSegment);
    for (int page = 0; page < pages; ++page) {
      multiply({scaled, queries(tile), size}, {page_keys + page, 1, 0, size},
               {scores + page * kPage, queries(tile), kSegment});
    }

    for (int query = 0; query < queries(tile); ++query) {
      const int position = first_position + query / group_, origin = first_page * kPage;
      exponentiate(scores + query * kSegment, pages * kPage, cache_.first_key(position) - origin,
                   position + 1 - origin, *nth(partials, query));
    }

    for (int i = 0; i < size; i += Vec::kSize) {
      multiply({scores, queries(tile), kSegment}, {page_keys, pages, (size + i) * kPage, kPage},
               {partials->values() + i, queries(tile), partial_lines() * Vec::kSize});
    }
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
  void merge(const Tile& tile, Partial* merged, Partial* next) const {
    for (int query = 0; query < queries(tile); ++query) {
      Partial &a = *nth(merged, query), &b = *nth(next, query);
      const float peak = std::max(a.peak, b.peak);
      const Vec a_factor = exp(Vec::all(a.peak - peak)), b_factor = exp(Vec::all(b.peak - peak));
      for (int i = 0; i < heads_.size; i += Vec::kSize) {
        fma(Vec::load(a.values() + i), a_factor, Vec::load(b.values() + i) * b_factor).store(a.values() + i);
      }
      a.total = a.total * a_factor.parts[0][0] + b.total * b_factor.parts[0][0];
      a.peak = peak;
    }
  }

  void finish(const Tile& tile, Partial* merged) const {
    for (int query = 0; query < queries(tile); ++query) {
      Partial& partial = *nth(merged, query);
      float* to =
          out_[tile.first_row + query / group_] + (tile.kv_head * group_ + query % group_) * heads_.size;
      const float inverse = 1 / partial.total;
      for (int i = 0; i < heads_.size; i += Vec::kSize)
        (Vec::load(partial.values() + i) * inverse).store(to + i);
    }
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

// Paged attention over a flat list of rows, each of which sees one run of keys.
//
// Keys are cut into segments at fixed positions. Each segment gives a partial softmax, and a query merges
// its partials in order. So it makes no difference whether one thread computes them all or many share
// them, nor which other queries are in the tile: a masked key adds an exact zero.
#pragma once

#include <vector>

#include "pool.h"
#include "segment.h"

namespace gemma {

// Its three phases are apart, so that the first and the last can be part of a product's jobs.
class Attention {
 public:
  // The first `rows` rows of the step attend.
  Attention(Heads heads, const PagedCache& cache, float scale, int rows);

  // Any thread may call these two.
  void set_query(int row, int head, const float* query) const;
  void store(int row, int kv_head, const float* key, const float* value) const;

  // One job, unless long sequences need more memory than one may take.
  void attend();

  // Gives those columns of what a row's heads found. Any thread may call this, once for each column.
  float* finish(int row, Range columns) const;

 private:
  // Consecutive tokens of one sequence. With the query heads that share one KV head, they make a tile.
  struct Passage {
    Range rows, segments;
    int first_partial = -1;  // if its segments are shared among threads

    bool is_shared() const { return first_partial >= 0; }
  };

  void cut_passages();
  void choose_shared_passages();
  int segment_cost(const Passage& passage) const;
  Range segments_in_wave(const Passage& passage) const;
  Tile tile(const Passage& passage, int kv_head) const;
  Partials partials(const Passage& passage, int kv_head, int segment) const;
  void attend_wave() const;
  void attend_whole(const Passage& passage, int kv_head) const;
  void merge_wave() const;
  const Passage& passage_of(int row) const;
  Partials merged(const Passage& passage, int row, int head) const;
  Softmax merge(const Passage& passage, int row, int head, Range columns) const;

  Heads heads_;
  const PagedCache& cache_;
  float scale_;  // which makes scores powers of 2
  int group_;    // query heads for each KV head
  Rows found_;
  RowsOf<int16_t> queries_;  // by KV head, so that a tile's lie together
  float* query_scales_;

  std::vector<Passage> passages_;
  int shared_queries_ = 0;  // of each KV head
  Range wave_{0, 1};        // of the shared passages' segments, counted from their first
  Partials partials_{};
};

}  // namespace gemma

// How attention is shared among threads.
#include "attention.h"

#include "activations.h"
#include "scratch.h"
#include "tasks.h"

namespace gemma {
namespace {

constexpr float kLog2E = 1.44269504f;
// In a prompt's tile, whose queries share the reading of each key.
constexpr int kFewestQueries = 16, kMostQueries = 96;
constexpr int kReadingCost = 8;         // of a segment, in queries
constexpr size_t kWaveBytes = 1 << 20;  // of partials that wait to be merged, for each thread
constexpr int kLeastWaveThreads = 16;

void divide(const float* sums, float total, int size, float* out) {
  const float inverse = 1 / total;
  fill(out, size, [=](int i) { return Vec::load(sums + i) * inverse; });
}

}  // namespace

Attention::Attention(Heads heads, const PagedCache& cache, float scale, int rows)
    : heads_(heads), cache_(cache), scale_(scale * kLog2E), group_(heads.queries / heads.kv) {
  thread_local Scratch found_memory, query_memory, scale_memory;
  found_ = found_memory.rows(rows, heads.queries * heads.size);
  queries_ = query_memory.rows<int16_t>(rows * heads.queries, heads.size);
  query_scales_ = scale_memory.get<float>(queries_.count);
  cut_passages();
  choose_shared_passages();
}

void Attention::set_query(int row, int head, const float* query) const {
  const int index = (head / group_ * found_.count + row) * group_ + head % group_;
  query_scales_[index] = round_for_scores(query, heads_.size, queries_[index]) * scale_;
}

void Attention::store(int row, int kv_head, const float* key, const float* value) const {
  thread_local Scratch memory;
  const int position = cache_.positions[row];
  const HeadPage page = find_page(cache_, heads_, row, position / kPage, kv_head);
  page.store(position % kPage, key, value, memory.get<int16_t>(heads_.size));
}

// Tiles shrink until each thread has two, so that a prompt is shared by its queries and not by its keys.
void Attention::cut_passages() {
  const int32_t *sequences = cache_.sequences, *positions = cache_.positions;
  const int most_queries = std::clamp(queries_.count / (2 * threads()), kFewestQueries, kMostQueries);
  for (int first = 0, end; first < found_.count; first = end) {
    for (end = first + 1; end < found_.count && (end + 1 - first) * group_ <= most_queries; ++end) {
      if (sequences[end] != sequences[first] || positions[end] != positions[end - 1] + 1) break;
    }
    const int first_key = cache_.first_key(positions[first]), last_key = cache_.last_keys[end - 1];
    passages_.push_back({{first, end}, {first_key / kSegment, last_key / kSegment + 1}});
  }
}

// Those whose tiles would keep the other threads waiting. Sharing a stream's costs little, so that is done
// sooner. The segments go in waves, so that their partials take bounded memory however long the context.
void Attention::choose_shared_passages() {
  const auto cost = [&](const Passage& passage) {
    return int64_t{segment_cost(passage)} * passage.segments.size();
  };
  int64_t total = 0;
  for (const Passage& passage : passages_) total += cost(passage) * heads_.kv;
  int most_segments = 0;
  for (Passage& passage : passages_) {
    const int tasks_each = passage.rows.size() == 1 ? 4 : 1;
    if (threads() == 1 || passage.segments.size() == 1 || cost(passage) * tasks_each * threads() <= total)
      continue;
    passage.first_partial = shared_queries_;
    shared_queries_ += passage.rows.size() * group_;
    most_segments = std::max(most_segments, passage.segments.size());
  }
  if (shared_queries_ == 0) return;

  const size_t floats = size_t(shared_queries_) * heads_.kv * Partials::floats(heads_.size);
  const size_t bytes = kWaveBytes * std::max(threads(), kLeastWaveThreads);
  wave_.end = std::clamp<size_t>(bytes / (floats * sizeof(float)), 1, most_segments);
  thread_local Scratch memory;
  partials_ = {memory.get<float>((1 + wave_.size()) * floats), heads_.size};
}

int Attention::segment_cost(const Passage& passage) const {
  return passage.rows.size() * group_ + kReadingCost;
}

Range Attention::segments_in_wave(const Passage& passage) const {
  return {std::min(wave_.begin, passage.segments.size()), std::min(wave_.end, passage.segments.size())};
}

Tile Attention::tile(const Passage& passage, int kv_head) const {
  const int first = (kv_head * found_.count + passage.rows.begin) * group_;
  const RowsOf<const int16_t> queries{queries_[first], passage.rows.size() * group_, heads_.size};
  return {cache_, heads_, passage.rows, kv_head, queries, query_scales_ + first};
}

// A passage's first segment goes straight to where the others are merged.
Partials Attention::partials(const Passage& passage, int kv_head, int segment) const {
  const int64_t place = segment ? 1 + segment % wave_.size() : 0;
  return partials_.from((place * heads_.kv + kv_head) * shared_queries_ + passage.first_partial);
}

void Attention::attend() {
  const auto goes_on = [&](const Passage& passage) {
    return passage.is_shared() && passage.segments.size() > wave_.end;
  };
  attend_wave();
  while (std::any_of(passages_.begin(), passages_.end(), goes_on)) {
    merge_wave();
    wave_ = {wave_.end, wave_.end + wave_.size()};
    attend_wave();
  }
}

// Its pieces are whole tiles and single segments, which differ in cost a thousandfold. So they are laid end
// to end by cost, and each task takes those that start in an equal stretch.
void Attention::attend_wave() const {
  const auto piece_cost = [&](const Passage& passage) {
    return int64_t{segment_cost(passage)} * (passage.is_shared() ? 1 : passage.segments.size());
  };
  std::vector<int64_t> starts{0};  // of each passage, within a KV head
  int pieces = 0;
  for (const Passage& passage : passages_) {
    const int own = passage.is_shared() ? segments_in_wave(passage).size() : wave_.begin == 0;
    starts.push_back(starts.back() + own * piece_cost(passage));
    pieces += own * heads_.kv;
  }

  const int64_t head_cost = starts.back(), total = head_cost * heads_.kv;
  const int tasks = std::min(pieces, 32 * threads());
  parallel_for(tasks, [&](int task) {
    for (int64_t at = total * task / tasks; at < total * (task + 1) / tasks;) {
      const int kv_head = at / head_cost;
      const auto start = std::upper_bound(starts.begin(), starts.end(), at % head_cost) - 1;
      const Passage& passage = passages_[start - starts.begin()];
      const int64_t cost = piece_cost(passage), within = at % head_cost - *start;
      at += cost - within % cost;
      if (within % cost) continue;
      if (passage.is_shared()) {
        const int segment = wave_.begin + within / cost;
        tile(passage, kv_head)
            .attend(passage.segments.begin + segment, false, partials(passage, kv_head, segment));
      } else {
        attend_whole(passage, kv_head);
      }
    }
  });
}

void Attention::attend_whole(const Passage& passage, int kv_head) const {
  thread_local Scratch memory;
  const Tile own = tile(passage, kv_head);
  const Partials merged{memory.get<float>(own.queries.count * Partials::floats(heads_.size)), heads_.size};
  for (int segment = passage.segments.begin; segment < passage.segments.end; ++segment)
    own.attend(segment, segment > passage.segments.begin, merged);
  for (int query = 0; query < own.queries.count; ++query) {
    float* to =
        found_[passage.rows.begin + query / group_] + (kv_head * group_ + query % group_) * heads_.size;
    divide(merged.sums(query), merged.softmax(query).total, heads_.size, to);
  }
}

const Attention::Passage& Attention::passage_of(int row) const {
  return *std::partition_point(passages_.begin(), passages_.end(),
                               [&](const Passage& passage) { return passage.rows.end <= row; });
}

// The partial that the others are merged into, of one query.
Partials Attention::merged(const Passage& passage, int row, int head) const {
  return partials(passage, head / group_, 0).from((row - passage.rows.begin) * group_ + head % group_);
}

// Merges the wave into some columns of a query's sums. The softmax is returned, since other columns need the
// old.
Softmax Attention::merge(const Passage& passage, int row, int head, Range columns) const {
  const Partials earlier = merged(passage, row, head);
  const int query = (row - passage.rows.begin) * group_ + head % group_;
  Softmax softmax = earlier.softmax(0);
  float* sums = earlier.sums(0) + columns.begin;
  const Range segments = segments_in_wave(passage);
  for (int segment = std::max(1, segments.begin); segment < segments.end; ++segment) {
    const Partials later = partials(passage, head / group_, segment);
    const Fades fades = softmax.take_in(later.softmax(query));
    const float* added = later.sums(query) + columns.begin;
    fill(sums, columns.size(), [=](int i) { return fades.merge(Vec::load(sums + i), Vec::load(added + i)); });
  }
  return softmax;
}

void Attention::merge_wave() const {
  std::vector<int> rows;
  for (const Passage& passage : passages_) {
    for (int row = passage.rows.begin; passage.is_shared() && row < passage.rows.end; ++row)
      rows.push_back(row);
  }
  parallel_for(rows.size() * heads_.queries, [&](int index) {
    const int row = rows[index / heads_.queries], head = index % heads_.queries;
    const Passage& passage = passage_of(row);
    merged(passage, row, head).softmax(0) = merge(passage, row, head, {0, heads_.size});
  });
}

float* Attention::finish(int row, Range columns) const {
  const Passage& passage = passage_of(row);
  if (passage.is_shared()) {
    for_groups(columns, heads_.size, [&](int head, int count) {
      const int origin = head * heads_.size, first = std::max(0, columns.begin - origin);
      const Softmax softmax = merge(passage, row, head, {first, first + count});
      divide(merged(passage, row, head).sums(0) + first, softmax.total, count, found_[row] + origin + first);
    });
  }
  return found_[row] + columns.begin;
}

void attend(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out) {
  Attention attention(heads, cache, scale, out.count);
  parallel_for(qkv.count, [&](int row) {
    const auto at = [&](int head) { return qkv[row] + head * heads.size; };
    for (int head = 0; row < out.count && head < heads.queries; ++head)
      attention.set_query(row, head, at(head));
    for (int head = 0; qkv.width > out.width && head < heads.kv; ++head)
      attention.store(row, head, at(heads.queries + head), at(heads.queries + heads.kv + head));
  });
  attention.attend();
  parallel_for(out.count * heads.queries, [&](int index) {
    const int row = index / heads.queries, first = index % heads.queries * heads.size;
    std::copy_n(attention.finish(row, {first, first + heads.size}), heads.size, out[row] + first);
  });
}

}  // namespace gemma

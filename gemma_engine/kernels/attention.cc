// How attention is shared among threads.
#include "attention.h"

#include "activations.h"
#include "scratch.h"
#include "tasks.h"

namespace gemma {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr int kFewestQueries = 16,
              kMostQueries = 96;        // in a prompt's tile, which all share each key's reading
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
  cut_spans();
  choose_shared_spans();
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
void Attention::cut_spans() {
  const int32_t *sequences = cache_.sequences, *positions = cache_.positions;
  const int most_queries = std::clamp(queries_.count / (2 * threads()), kFewestQueries, kMostQueries);
  for (int first = 0, end; first < found_.count; first = end) {
    for (end = first + 1; end < found_.count && (end + 1 - first) * group_ <= most_queries; ++end) {
      if (sequences[end] != sequences[first] || positions[end] != positions[end - 1] + 1) break;
    }
    const int first_key = cache_.first_key(positions[first]), last_key = cache_.last_keys[end - 1];
    spans_.push_back({{first, end}, {first_key / kSegment, last_key / kSegment + 1}});
  }
}

// Those whose tiles would keep the other threads waiting. Sharing a stream's costs little, so that is done
// sooner. The segments go in waves, so that their partials take bounded memory however long the context.
void Attention::choose_shared_spans() {
  const auto cost = [&](const Span& span) { return int64_t{segment_cost(span)} * span.segments.size(); };
  int64_t total = 0;
  for (const Span& span : spans_) total += cost(span) * heads_.kv;
  int most_segments = 0;
  for (Span& span : spans_) {
    const int tasks_each = span.rows.size() == 1 ? 4 : 1;
    if (threads() == 1 || span.segments.size() == 1 || cost(span) * tasks_each * threads() <= total) continue;
    span.first_partial = shared_queries_;
    shared_queries_ += span.rows.size() * group_;
    most_segments = std::max(most_segments, span.segments.size());
  }
  if (shared_queries_ == 0) return;

  const size_t floats = size_t(shared_queries_) * heads_.kv * Partials::floats(heads_.size);
  const size_t bytes = kWaveBytes * std::max(threads(), kLeastWaveThreads);
  wave_size_ = std::clamp<size_t>(bytes / (floats * sizeof(float)), 1, most_segments);
  wave_ = {0, wave_size_};
  thread_local Scratch memory;
  partials_ = {memory.get<float>((1 + wave_size_) * floats), heads_.size};
}

int Attention::segment_cost(const Span& span) const { return span.rows.size() * group_ + kReadingCost; }

Range Attention::segments_in_wave(const Span& span) const {
  return {std::min(wave_.begin, span.segments.size()), std::min(wave_.end, span.segments.size())};
}

Tile Attention::tile(const Span& span, int kv_head) const {
  const int first = (kv_head * found_.count + span.rows.begin) * group_;
  const RowsOf<const int16_t> queries{queries_[first], span.rows.size() * group_, heads_.size};
  return {cache_, heads_, span.rows, kv_head, queries, query_scales_ + first};
}

// A span's first segment goes straight to where the others are merged.
Partials Attention::partials(const Span& span, int kv_head, int segment) const {
  const int64_t place = segment ? 1 + segment % wave_size_ : 0;
  return partials_.from((place * heads_.kv + kv_head) * shared_queries_ + span.first_partial);
}

void Attention::attend() {
  const auto goes_on = [&](const Span& span) { return span.is_shared() && span.segments.size() > wave_.end; };
  attend_wave();
  while (std::any_of(spans_.begin(), spans_.end(), goes_on)) {
    merge_wave();
    wave_ = {wave_.end, wave_.end + wave_size_};
    attend_wave();
  }
}

// Its pieces are whole tiles and single segments, which differ in cost a thousandfold. So they are laid end
// to end by cost, and each task takes those that start in an equal stretch.
void Attention::attend_wave() const {
  const auto piece_cost = [&](const Span& span) {
    return int64_t{segment_cost(span)} * (span.is_shared() ? 1 : span.segments.size());
  };
  std::vector<int64_t> starts{0};  // of each span, within a KV head
  int pieces = 0;
  for (const Span& span : spans_) {
    const int own = span.is_shared() ? segments_in_wave(span).size() : wave_.begin == 0;
    starts.push_back(starts.back() + own * piece_cost(span));
    pieces += own * heads_.kv;
  }

  const int64_t head_cost = starts.back(), total = head_cost * heads_.kv;
  const int tasks = std::min(pieces, 32 * threads());
  parallel_for(tasks, [&](int task) {
    for (int64_t at = total * task / tasks; at < total * (task + 1) / tasks;) {
      const int kv_head = at / head_cost;
      const auto start = std::upper_bound(starts.begin(), starts.end(), at % head_cost) - 1;
      const Span& span = spans_[start - starts.begin()];
      const int64_t cost = piece_cost(span), within = at % head_cost - *start;
      at += cost - within % cost;
      if (within % cost) continue;
      if (span.is_shared()) {
        const int segment = wave_.begin + within / cost;
        tile(span, kv_head).attend(span.segments.begin + segment, false, partials(span, kv_head, segment));
      } else {
        attend_whole(span, kv_head);
      }
    }
  });
}

void Attention::attend_whole(const Span& span, int kv_head) const {
  thread_local Scratch memory;
  const Tile own = tile(span, kv_head);
  const Partials merged{memory.get<float>(own.queries.count * Partials::floats(heads_.size)), heads_.size};
  for (int segment = span.segments.begin; segment < span.segments.end; ++segment)
    own.attend(segment, segment > span.segments.begin, merged);
  for (int query = 0; query < own.queries.count; ++query) {
    float* to = found_[span.rows.begin + query / group_] + (kv_head * group_ + query % group_) * heads_.size;
    divide(merged.sums(query), merged.softmax(query).total, heads_.size, to);
  }
}

const Attention::Span& Attention::span_of(int row) const {
  return *std::partition_point(spans_.begin(), spans_.end(),
                               [&](const Span& span) { return span.rows.end <= row; });
}

// The partial that the others are merged into, of one query.
Partials Attention::merged(const Span& span, int row, int head) const {
  return partials(span, head / group_, 0).from((row - span.rows.begin) * group_ + head % group_);
}

// Merges the wave into some columns of a query's sums. The softmax is returned, since other columns need the
// old.
Softmax Attention::merge(const Span& span, int row, int head, Range columns) const {
  const Partials earlier = merged(span, row, head);
  const int query = (row - span.rows.begin) * group_ + head % group_;
  Softmax softmax = earlier.softmax(0);
  float* sums = earlier.sums(0) + columns.begin;
  const Range segments = segments_in_wave(span);
  for (int segment = std::max(1, segments.begin); segment < segments.end; ++segment) {
    const Partials later = partials(span, head / group_, segment);
    const Fades fades = softmax.take_in(later.softmax(query));
    const float* added = later.sums(query) + columns.begin;
    fill(sums, columns.size(), [=](int i) { return fades.merge(Vec::load(sums + i), Vec::load(added + i)); });
  }
  return softmax;
}

void Attention::merge_wave() const {
  std::vector<int> rows;
  for (const Span& span : spans_) {
    for (int row = span.rows.begin; span.is_shared() && row < span.rows.end; ++row) rows.push_back(row);
  }
  parallel_for(rows.size() * heads_.queries, [&](int index) {
    const int row = rows[index / heads_.queries], head = index % heads_.queries;
    const Span& span = span_of(row);
    merged(span, row, head).softmax(0) = merge(span, row, head, {0, heads_.size});
  });
}

float* Attention::finish(int row, Range columns) const {
  const Span& span = span_of(row);
  if (span.is_shared()) {
    for_groups(columns, heads_.size, [&](int head, int count) {
      const int origin = head * heads_.size, first = std::max(0, columns.begin - origin);
      const Softmax softmax = merge(span, row, head, {first, first + count});
      divide(merged(span, row, head).sums(0) + first, softmax.total, count, found_[row] + origin + first);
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

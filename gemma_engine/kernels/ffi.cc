// The kernels as XLA custom calls.
//
// Weights and the cache arrive whole, with a layer index, because XLA would copy a slice. Arrays of rows are
// padded to a bucket and arrive with the true count; rows past it are neither read nor written.
#include <algorithm>
#include <cstring>
#include <exception>
#include <numeric>

#include "arguments.h"
#include "placement.h"
#include "pool.h"

namespace gemma {
namespace {

template <class Buffer>
void require_in_place(Buffer input, Out<Buffer> output) {
  require(input.typed_data() == output->typed_data(), "an output is not aliased to its input");
}

// With no `kv_heads`, the rows hold only queries.
Heads split_heads(int width, int kv_heads, int head_size) {
  require(kv_heads >= 0 && head_size > 0 && head_size % 16 == 0, "the head size is not a multiple of 16");
  const int queries = width / head_size - 2 * kv_heads;
  require(width % head_size == 0 && queries > 0, "qkv does not split into heads");
  return {queries, kv_heads, head_size};
}

ConstRows all_rows(FloatTable table) { return {table.typed_data(), size(table, 0), size(table, 1)}; }

Formula input(Arguments& given, Int count, int width) {
  Formula x = given.formula(count);
  require(x.width() == width, "rows have the wrong width");
  return x;
}

void embed_op(Packed table, Ints tokens, Int count, float scale, Out<FloatTable> out) {
  const Matrix embedding = matrix(table, 0, false);
  require(embedding.precision != kInt8, "a table is never int8");
  const int32_t* ids = per_row(tokens, count);
  for (int row = 0; row < value(count); ++row) index(ids[row], embedding.outputs(), "token");
  embed(embedding, ids, scale, rows(*out, count, embedding.inputs()));
}

void evaluate_op(Arguments& given, Out<FloatTable> out) {
  const Int count = given.next<Int>();
  const Formula x = given.formula(count);
  evaluate(x, rows(*out, count, x.width()));
}

void linear_op(Arguments& given, Out<FloatTable> out) {
  const Int layer = given.next<Int>(), count = given.next<Int>();
  const Linear weights = given.linear(layer, count);
  linear(input(given, count, weights.inputs()), weights, rows(*out, count, weights.outputs()));
}

void gated_mlp_op(Arguments& given, Out<FloatTable> out) {
  const Int layer = given.next<Int>(), count = given.next<Int>();
  const GatedMlp weights = given.gated_mlp(layer, count);
  const int width = weights.gate_up.inputs();
  gated_mlp(input(given, count, width), weights, rows(*out, count, width));
}

void route_op(FloatTable scores, FloatTable scales, Int layer, Int count, float scale, Out<IntTable> chosen,
              Out<FloatTable> shares) {
  const int experts = size(scales, 1), kept = size(*chosen, 1);
  require(0 < kept && kept <= experts && experts <= size(scores, 1) && size(*shares, 1) == kept,
          "the number of experts to choose is out of range");
  route(rows(scores, count), scale, vector_of(scales, layer, experts), experts, rows(*chosen, count),
        rows(*shares, count));
}

void mix_experts_op(Arguments& given, Out<FloatTable> out) {
  const Int layer = given.next<Int>(), count = given.next<Int>();
  const auto chosen = rows(given.next<IntTable>(), count);
  const Rows shares = rows(given.next<FloatTable>(), count);
  const int experts = given.integer();
  const GatedMlp weights = given.gated_mlp(layer, count, experts);
  require(chosen.width > 0 && shares.width == chosen.width, "the shares do not match the chosen experts");
  for (int pick = 0; pick < chosen.count * chosen.width; ++pick) index(chosen.data[pick], experts, "expert");
  const int width = weights.gate_up.inputs();
  mix_experts(input(given, count, width), chosen, shares, weights, experts, rows(*out, count, width));
}

void new_pages_op(Out<ffi::AnyBuffer> pages) {
  clear_lazily(static_cast<char*>(pages->untyped_data()), pages->size_bytes());
}

void empty_op(Out<FloatTable>) {}

void best_tokens_op(FloatTable x, Packed head, Packed screen, BitTable allowed, Int count, int32_t rescored,
                    bool bf16_dots, Out<IntTable> tokens, Out<FloatTable> logits) {
  const Matrix exact = matrix(head, 0, bf16_dots), rough = matrix(screen, 0, bf16_dots);
  const int kept = size(*logits, 1);
  require(exact.panels == rough.panels && exact.inputs() == rough.inputs(),
          "the screen does not match the head");
  require(size(allowed, 1) == exact.panels, "the mask does not match the head");
  require(size(*tokens, 1) == kept && 0 < kept && kept <= rescored && kept <= exact.outputs(),
          "the number of tokens to keep is out of range");
  best_tokens(rows(x, count, exact.inputs()), exact, rough, rows(allowed, count), rescored,
              rows(*tokens, count), rows(*logits, count));
}

void rotations_op(Ints positions, Floats frequencies, Int count, Out<FloatTable> out) {
  rotations(per_row(positions, count), frequencies.typed_data(), rows(*out, count, 2 * size(frequencies, 0)));
}

Turning read_turning(Arguments& given, Int layer, Int count, int head_size) {
  const Turning turning{
      rows(given.next<FloatTable>(), count), vector_of(given.next<FloatTable>(), layer, head_size),
      vector_of(given.next<FloatTable>(), layer, head_size), bool(given.integer()), given.number()};
  require(turning.rotations.width % 32 == 0 && turning.rotations.width <= head_size,
          "the rotations do not fit the heads");
  return turning;
}

void rotate_op(Arguments& given, Out<FloatTable> out) {
  const FloatTable qkv = given.next<FloatTable>();
  const Int layer = given.next<Int>(), count = given.next<Int>();
  const int kv_heads = given.integer(), head_size = given.integer();
  require_in_place(qkv, out);
  rotate(rows(qkv, count), split_heads(size(qkv, 1), kv_heads, head_size),
         read_turning(given, layer, count, head_size));
}

void soft_cap_op(FloatTable x, Int count, float cap, Out<FloatTable> out) {
  require_in_place(x, out);
  soft_cap(rows(x, count, size(x, 1)), cap);
}

void check_pages(const PagedCache& cache, int count, int pages) {
  for (int row = 0; row < count; ++row) {
    const int sequence = index(cache.sequences[row], cache.page_tables.count, "sequence");
    const int position = index(cache.positions[row], int64_t{cache.page_tables.width} * kPage, "position");
    const bool follows =
        row > 0 && sequence == cache.sequences[row - 1] && position == cache.positions[row - 1] + 1;
    const int last = index(cache.last_keys[row], int64_t{cache.page_tables.width} * kPage, "last key");
    require(last >= position && !(follows && last < cache.last_keys[row - 1]),
            "the last keys are out of order");
    for (int page = (follows ? cache.last_keys[row - 1] : cache.first_key(position)) / kPage;
         page <= last / kPage; ++page) {
      index(cache.page_tables[sequence][page], pages, "page");
    }
  }
}

// What both kinds of attention are given of the cache and the step.
struct Attending {
  PagedCache cache;
  Int count, queries;  // the rows that are stored, and the first so many that attend
  int kv_heads, head_size;
  bool stores;
  float scale;

  Heads heads_of(int qkv_width) const {
    Heads heads = split_heads(qkv_width, stores ? kv_heads : 0, head_size);
    heads.kv = kv_heads;
    require(heads.kv > 0 && heads.queries % heads.kv == 0, "the queries do not share the keys evenly");
    return heads;
  }
};

Attending read_attending(Arguments& given, Out<Pages> written) {
  const Pages pages = given.next<Pages>();
  const IntTable tables = given.next<IntTable>();
  const Int layer = given.next<Int>(), count = given.next<Int>(), queries = given.next<Int>();
  require_in_place(pages, written);
  require(size(pages, 3) == 2 && size(pages, 4) == kPage, "the cache does not hold pages of keys and values");
  index(value(queries), value(count) + 1, "query count");

  const int64_t layer_size = pages.element_count() / size(pages, 0);
  const PagedCache cache{pages.typed_data() + index(value(layer), size(pages, 0), "layer") * layer_size,
                         {tables.typed_data(), size(tables, 0), size(tables, 1)},
                         per_row(given.next<Ints>(), count),
                         per_row(given.next<Ints>(), count),
                         per_row(given.next<Ints>(), count),
                         given.integer()};
  require(cache.window >= 0, "the window is negative");
  check_pages(cache, value(count), size(pages, 1));
  return {cache,         count, queries, size(pages, 2), size(pages, 5) - kScaleShorts, bool(given.integer()),
          given.number()};
}

void attend_op(Arguments& given, Out<FloatTable> out, Out<Pages> written) {
  const Attending step = read_attending(given, written);
  const Rows qkv = rows(given.next<FloatTable>(), step.count);
  const Heads heads = step.heads_of(qkv.width);
  attend(qkv, heads, step.cache, step.scale, rows(*out, step.queries, heads.queries * heads.size));
}

void self_attention_op(Arguments& given, Out<FloatTable> out, Out<Pages> written) {
  const Attending step = read_attending(given, written);
  const Int layer = given.next<Int>(), count = step.stores ? step.count : step.queries;
  const Linear qkv = given.linear(layer, count), output = given.linear(layer, step.queries);
  const float* bias = vector_of(given.next<FloatTable>(), layer, qkv.outputs());
  const Heads heads = step.heads_of(qkv.outputs());
  require(output.inputs() == heads.queries * heads.size, "the output matrix does not fit the heads");
  const Turning turning = read_turning(given, layer, count, heads.size);
  const FloatTable gate_table = given.next<FloatTable>();
  const float* gates =
      gate_table.element_count() ? rows(gate_table, step.queries, output.inputs()).data : nullptr;
  self_attention(input(given, count, qkv.inputs()), {qkv, output, bias, heads, turning, step.scale, gates},
                 step.cache, rows(*out, step.queries, output.outputs()));
}

void log_mel_op(FloatTable frames, FloatTable filters, Int count, float floor, Out<FloatTable> out) {
  const int width = size(frames, 1);
  require(width > 1 && (width & (width - 1)) == 0 && size(filters, 0) == width / 2 + 1 && floor > 0,
          "the filters do not fit the frames");
  log_mel(rows(frames, count), all_rows(filters), floor, rows(*out, count, size(filters, 1)));
}

void convolve_op(FloatTable x, FloatTable taps, Int count, Out<FloatTable> out) {
  const int width = size(taps, 1);
  convolve(rows(x, count, width), all_rows(taps), rows(*out, count, width));
}

void attend_nearby_op(FloatTable qkv, FloatTable by_distance, Int count, int32_t heads, float cap,
                      Out<FloatTable> out) {
  const int width = size(by_distance, 1);
  require(heads > 0 && width % (16 * heads) == 0, "the head size is not a multiple of 16");
  index(size(by_distance, 0) - 1, 16, "farthest distance");
  attend_nearby(rows(qkv, count, 3 * width), all_rows(by_distance), heads, cap, rows(*out, count, width));
}

// Each sequence's rows, which must follow on from its state.
std::vector<StateRun> state_runs(IntTable tables, Ints sequences, Ints positions, Int count, int slots) {
  require(size(tables, 1) * sizeof(int32_t) >= sizeof(StateTable), "the state tables are too narrow");
  const int32_t *sequence_of = per_row(sequences, count), *position_of = per_row(positions, count);
  std::vector<int> order(value(count));
  std::iota(order.begin(), order.end(), 0);
  const auto place = [&](int row) { return std::pair(sequence_of[row], position_of[row]); };
  std::sort(order.begin(), order.end(), [&](int a, int b) { return place(a) < place(b); });
  std::vector<StateRun> runs;
  for (int row : order) {
    if (runs.empty() || sequence_of[runs.back().rows[0]] != sequence_of[row]) {
      StateTable table;
      const int64_t sequence = index(sequence_of[row], size(tables, 0), "sequence");
      std::memcpy(&table, tables.typed_data() + sequence * size(tables, 1), sizeof table);
      index(table.own, slots, "slot");
      for (int64_t slot : {table.source, table.snapshots[0].slot, table.snapshots[1].slot})
        index(std::max<int64_t>(slot, 0), slots, "slot");
      require(position_of[row] >= 0 && position_of[row] == table.length, "a state cannot be rewound");
      runs.push_back({table, position_of[row], {}});
    }
    StateRun& run = runs.back();
    require(position_of[row] - run.first_position == int(run.rows.size()), "a sequence's rows have a gap");
    run.rows.push_back(row);
  }
  return runs;
}

void recur_op(FloatTable mixed, FloatTable decays, FloatTable writes, FloatTables convolutions,
              FloatTable rates, FloatTable rate_biases, FloatTable gains, FloatTables slots, IntTable tables,
              Ints sequences, Ints positions, Int count, Int layer, Int layer_in_cache, int32_t key_heads,
              int32_t key_size, bool is_tiled, float eps, Out<FloatTable> out, Out<FloatTables> written) {
  require_in_place(slots, written);
  const int heads = size(rates, 1), value_size = size(gains, 1), taps = size(convolutions, 2);
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && key_size > 0 && key_size % 16 == 0 &&
              value_size > 0 && value_size % kStateColumns == 0 && taps > 0 && rate_biases.element_count(),
          "the heads have the wrong shape");
  const float* convolution = convolutions.typed_data() + index(value(layer), size(convolutions, 0), "layer") *
                                                             size(convolutions, 1) * taps;
  const DeltaNet net{key_heads,
                     heads,
                     key_size,
                     value_size,
                     taps,
                     is_tiled,
                     convolution,
                     vector_of(rates, layer, heads),
                     vector_of(rate_biases, layer, heads),
                     vector_of(gains, layer, value_size),
                     eps};
  require(size(convolutions, 1) == net.channels() && size(slots, 2) == net.state_size() &&
              size(decays, 1) >= heads && size(writes, 1) >= heads,
          "the weights or the states do not fit the heads");
  const Rows all{slots.typed_data(), size(slots, 0) * size(slots, 1), size(slots, 2)};
  const Rows own{all[index(value(layer_in_cache), size(slots, 0), "layer") * size(slots, 1)], size(slots, 1),
                 all.width};
  recur(rows(mixed, count, net.channels() + heads * value_size), rows(decays, count), rows(writes, count),
        net, state_runs(tables, sequences, positions, count, own.count), own,
        rows(*out, count, heads * value_size));
}

void edit_op(FloatTable x, Ints sequences, Ints positions, IntTable places, FloatTables vectors, Int edits,
             Int layer, Int count, Out<FloatTable> out) {
  require_in_place(x, out);
  require(size(places, 1) == 4 && size(vectors, 0) == size(places, 0) && size(vectors, 1) == 2,
          "the edits have the wrong shape");
  const Rows h = rows(x, count, size(vectors, 2));
  const int32_t *sequence_of = per_row(sequences, count), *position_of = per_row(positions, count);
  const auto table = rows(places, edits);
  for (int64_t at = 0; at < table.count; ++at) {
    if (table[at][0] != value(layer)) continue;
    const int sequence = table[at][1], steers = table[at][2], position = table[at][3];
    const float *u = vectors.typed_data() + 2 * at * h.width, *w = u + h.width;
    for (int row = 0; row < h.count; ++row) {
      if (sequence_of[row] != sequence || (steers && position_of[row] == 0)) continue;
      if (position < 0 || position == position_of[row]) edit(h[row], h.width, steers ? nullptr : u, w);
    }
  }
}

void capture_op(FloatTable states, FloatTable x, IntTable places, Int captures, Int layer, Int count,
                Out<FloatTable> out) {
  require_in_place(states, out);
  require(size(places, 1) == 2, "the captures have the wrong shape");
  const Rows kept = rows(states, captures, size(x, 1)), h = rows(x, count);
  const auto table = rows(places, captures);
  for (int at = 0; at < table.count; ++at) {
    if (table[at][0] != value(layer)) continue;
    std::copy_n(h[index(table[at][1], h.count, "row")], h.width, kept[at]);
  }
}

// No exception may cross into XLA.
template <class Call>
ffi::Error guarded(const Call& call) try {
  const auto kept = keep_threads();
  call();
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(error.what());
}

template <class... Args>
auto handler_of(void (*op)(Args...)) {
  return [op](Args... args) { return guarded([&] { op(args...); }); };
}

template <class... Results>
auto handler_of(void (*op)(Arguments&, Results...)) {
  return [op](ffi::RemainingArgs buffers, ffi::Span<const int32_t> integers, ffi::Span<const float> numbers,
              Results... results) {
    Arguments given(buffers, integers, numbers);
    return guarded([&] { op(given, results...); });
  };
}

auto takes_any() {
  return ffi::Ffi::Bind()
      .RemainingArgs()
      .Attr<ffi::Span<const int32_t>>("integers")
      .Attr<ffi::Span<const float>>("numbers");
}

// A binding that begins with these arguments.
template <class First, class... Rest, class Binding = decltype(ffi::Ffi::Bind())>
auto takes(Binding&& binding = ffi::Ffi::Bind()) {
  if constexpr (sizeof...(Rest) == 0) {
    return std::move(binding).template Arg<First>();
  } else {
    return takes<Rest...>(std::move(binding).template Arg<First>());
  }
}

}  // namespace

#define GEMMA_OP(name, binding)                                                 \
  GEMMA_EXPORT XLA_FFI_Error* gemma_##name(XLA_FFI_CallFrame* frame) {          \
    static auto* const handler = (binding).To(handler_of(name##_op)).release(); \
    return handler->Call(frame);                                                \
  }

// clang-format off
GEMMA_OP(embed, (takes<Packed, Ints, Int>().Attr<float>("scale").Ret<FloatTable>()))
GEMMA_OP(evaluate, (takes_any().Ret<FloatTable>()))
GEMMA_OP(linear, (takes_any().Ret<FloatTable>()))
GEMMA_OP(gated_mlp, (takes_any().Ret<FloatTable>()))
GEMMA_OP(route, (takes<FloatTable, FloatTable, Int, Int>().Attr<float>("scale").Ret<IntTable>().Ret<FloatTable>()))
GEMMA_OP(mix_experts, (takes_any().Ret<FloatTable>()))
GEMMA_OP(best_tokens, (takes<FloatTable, Packed, Packed, BitTable, Int>()
    .Attr<int32_t>("rescored").Attr<bool>("bf16_dots").Ret<IntTable>().Ret<FloatTable>()))
GEMMA_OP(rotations, (takes<Ints, Floats, Int>().Ret<FloatTable>()))
GEMMA_OP(rotate, (takes_any().Ret<FloatTable>()))
GEMMA_OP(soft_cap, (takes<FloatTable, Int>().Attr<float>("cap").Ret<FloatTable>()))
GEMMA_OP(new_pages, (ffi::Ffi::Bind().Ret<ffi::AnyBuffer>()))
GEMMA_OP(empty, (ffi::Ffi::Bind().Ret<FloatTable>()))
GEMMA_OP(attend, (takes_any().Ret<FloatTable>().Ret<Pages>()))
GEMMA_OP(self_attention, (takes_any().Ret<FloatTable>().Ret<Pages>()))
GEMMA_OP(log_mel, (takes<FloatTable, FloatTable, Int>().Attr<float>("floor").Ret<FloatTable>()))
GEMMA_OP(convolve, (takes<FloatTable, FloatTable, Int>().Ret<FloatTable>()))
GEMMA_OP(attend_nearby, (takes<FloatTable, FloatTable, Int>()
    .Attr<int32_t>("heads").Attr<float>("cap").Ret<FloatTable>()))
GEMMA_OP(recur, (takes<FloatTable, FloatTable, FloatTable, FloatTables, FloatTable, FloatTable, FloatTable,
    FloatTables, IntTable, Ints, Ints, Int, Int, Int>().Attr<int32_t>("key_heads").Attr<int32_t>("key_size")
    .Attr<bool>("is_tiled").Attr<float>("eps").Ret<FloatTable>().Ret<FloatTables>()))
GEMMA_OP(edit, (takes<FloatTable, Ints, Ints, IntTable, FloatTables, Int, Int, Int>().Ret<FloatTable>()))
GEMMA_OP(capture, (takes<FloatTable, FloatTable, IntTable, Int, Int, Int>().Ret<FloatTable>()))
// clang-format on

}  // namespace gemma

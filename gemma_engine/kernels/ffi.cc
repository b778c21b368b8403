// The kernels as XLA custom calls. Every shape and index is checked here, so that no kernel has to.
//
// Weights and the cache arrive whole, with a layer index, because XLA would copy a slice. Arrays of rows are
// padded to a bucket and arrive with the true count; rows past it are neither read nor written.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <numeric>
#include <stdexcept>
#include <string>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace gemma {
namespace {

namespace ffi = xla::ffi;
using Int = ffi::BufferR0<ffi::S32>;
using Ints = ffi::BufferR1<ffi::S32>;
using IntTable = ffi::BufferR2<ffi::S32>;
using IntTables = ffi::BufferR3<ffi::S32>;
using BitTable = ffi::BufferR2<ffi::U16>;
using Floats = ffi::BufferR1<ffi::F32>;
using FloatTable = ffi::BufferR2<ffi::F32>;
using FloatTables = ffi::BufferR3<ffi::F32>;
using Packed = ffi::BufferR4<ffi::U8>;
using Panels = ffi::BufferR3<ffi::F16>;
using Pages = ffi::Buffer<ffi::S16, 6>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

int64_t index(int64_t value, int64_t size, const char* what) {
  if (0 <= value && value < size) return value;
  throw std::invalid_argument(std::string(what) + " " + std::to_string(value) + " is not in [0, " +
                              std::to_string(size) + ")");
}

template <class Buffer>
int size(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

int value(Int scalar) { return *scalar.typed_data(); }

template <class Table>
auto rows(Table table, Int count) {
  using Element = std::remove_pointer_t<decltype(table.typed_data())>;
  index(value(count), size(table, 0) + 1, "row count");
  return RowsOf<Element>{table.typed_data(), value(count), size(table, 1)};
}

Rows rows(FloatTable table, Int count, int width) {
  require(size(table, 1) == width && width % 16 == 0, "rows have the wrong width");
  return rows(table, count);
}

const int32_t* per_row(Ints values, Int count) {
  index(value(count), size(values, 0) + 1, "row count");
  return values.typed_data();
}

Matrix matrix(Packed stack, int layer, bool bf16_dots) {
  const auto precision = std::find(std::begin(kPrecisions), std::end(kPrecisions), size(stack, 3));
  require(precision != std::end(kPrecisions), "the weights are not packed at a known precision");
  Matrix result{stack.typed_data(), size(stack, 1), size(stack, 2), *precision, bf16_dots};
  result.data = result.panel(index(layer, size(stack, 0), "layer") * result.panels);
  return result;
}

template <class Buffer>
Buffer remaining(ffi::RemainingArgs arguments, int which) {
  auto found = arguments.get<Buffer>(index(which, arguments.size(), "argument"));
  require(found.has_value(), "the weights have the wrong type or rank");
  return found.value();
}

// The parts of one layer's matrix. `places` says which stack holds each, and where; or, empty, that there is
// one stack of whole matrices. Its stacks begin at `first`.
std::vector<Matrix> parts_of(ffi::RemainingArgs stacks, IntTables places, Int layer, bool bf16_dots,
                             int first = 0) {
  const auto stack = [&](int which) { return remaining<Packed>(stacks, first + which); };
  if (places.element_count() == 0) return {matrix(stack(0), value(layer), bf16_dots)};
  require(size(places, 2) == 2, "the places have the wrong shape");
  const int32_t* place =
      places.typed_data() + index(value(layer), size(places, 0), "layer") * size(places, 1) * 2;
  std::vector<Matrix> parts;
  for (int part = 0; part < size(places, 1); ++part, place += 2) {
    parts.push_back(matrix(stack(place[0]), place[1], bf16_dots));
    require(parts.back().inputs() == parts[0].inputs(), "the parts differ in their inputs");
  }
  return parts;
}

// One layer's, from the six arguments that follow the stacks if the matrix has any.
Loras loras_of(ffi::RemainingArgs arguments, int first, Int layer, Int count, int inputs) {
  if (size_t(first) == arguments.size()) return {};
  const Panels down = remaining<Panels>(arguments, first), up = remaining<Panels>(arguments, first + 1);
  const IntTable terms = remaining<IntTable>(arguments, first + 2);
  const Floats scales = remaining<Floats>(arguments, first + 3);
  const Ints starts = remaining<Ints>(arguments, first + 4), adapters = remaining<Ints>(arguments, first + 5);
  require(down.element_count() == size_t(size(terms, 0)) * kLoraRank * inputs &&
              up.element_count() == size_t(size(up, 0)) * kLoraRank * kPanel &&
              size(terms, 1) * sizeof(int32_t) == sizeof(LoraTerm) && size(scales, 0) == size(terms, 0),
          "the LoRAs have the wrong shape");
  const int32_t* span = starts.typed_data() + index(value(layer), size(starts, 0) - 1, "layer");
  const int64_t end = index(span[1], size(terms, 0) + 1, "term"), begin = index(span[0], end + 1, "term");
  const Loras loras{per_row(adapters, count),
                    reinterpret_cast<const LoraTerm*>(terms.typed_data()) + begin,
                    int(end - begin),
                    scales.typed_data() + begin,
                    down.typed_data() + begin * kLoraRank * inputs,
                    up.typed_data()};
  for (const LoraTerm* term = loras.terms; term < loras.terms + loras.count; ++term)
    index(term->first_up, int64_t{size(up, 0)} - term->outputs + 1, "panel");
  return loras;
}

int outputs_of(const std::vector<Matrix>& parts) {
  int outputs = 0;
  for (const Matrix& part : parts) outputs += part.outputs();
  return outputs;
}

int gated_outputs(const std::vector<Matrix>& parts) {
  require(
      parts.size() == 1 ? parts[0].panels % 2 == 0 : parts.size() == 2 && parts[0].panels == parts[1].panels,
      "the weights are not a gate and an up of equal size");
  return outputs_of(parts) / 2;
}

Activation activation(bool gelu) { return gelu ? Activation::kGelu : Activation::kSilu; }

// An empty stack stands for a norm that the model lacks.
const float* gain(FloatTable stack, Int layer, int width) {
  if (stack.element_count() == 0) return nullptr;
  require(size(stack, 1) == width, "the gain has the wrong width");
  return stack.typed_data() + index(value(layer), size(stack, 0), "layer") * width;
}

template <class Buffer>
void require_in_place(Buffer input, Out<Buffer> output) {
  require(input.typed_data() == output->typed_data(), "an output is not aliased to its input");
}

// With no `kv_heads`, the rows hold only queries.
Heads split_heads(FloatTable qkv, int kv_heads, int head_size) {
  require(kv_heads >= 0 && head_size > 0 && head_size % 16 == 0, "the head size is not a multiple of 16");
  const int queries = size(qkv, 1) / head_size - 2 * kv_heads;
  require(size(qkv, 1) % head_size == 0 && queries > 0, "qkv does not split into heads");
  return {queries, kv_heads, head_size};
}

void embed_op(Packed table, Ints tokens, Int count, float scale, Out<FloatTable> out) {
  const Matrix embedding = matrix(table, 0, false);
  require(embedding.precision != kInt8, "a table is never int8");
  const int32_t* ids = per_row(tokens, count);
  for (int row = 0; row < value(count); ++row) index(ids[row], embedding.outputs(), "token");
  embed(embedding, ids, scale, rows(*out, count, embedding.inputs()));
}

void linear_op(FloatTable x, IntTables places, Int layer, Int count, ffi::RemainingArgs weights,
               int32_t stacks, bool bf16_dots, Out<FloatTable> out) {
  const auto parts = parts_of(weights, places, layer, bf16_dots);
  linear(rows(x, count, parts[0].inputs()), parts, rows(*out, count, outputs_of(parts)),
         loras_of(weights, stacks, layer, count, parts[0].inputs()));
}

void gated_linear_op(FloatTable x, IntTables places, Int layer, Int count, ffi::RemainingArgs weights,
                     int32_t stacks, bool gelu, bool bf16_dots, Out<FloatTable> out) {
  const auto parts = parts_of(weights, places, layer, bf16_dots);
  gated_linear(rows(x, count, parts[0].inputs()), parts, activation(gelu),
               rows(*out, count, gated_outputs(parts)),
               loras_of(weights, stacks, layer, count, parts[0].inputs()));
}

void gate_op(FloatTable gates, FloatTable ups, Int count, int32_t kind, Out<FloatTable> out) {
  const int width = size(gates, 1);
  gate(rows(gates, count, width), rows(ups, count, width), Activation(index(kind, 3, "activation")),
       rows(*out, count, width));
}

void route_op(FloatTable scores, FloatTable scales, Int layer, Int count, float scale, Out<IntTable> chosen,
              Out<FloatTable> shares) {
  const int experts = size(scales, 1), kept = size(*chosen, 1);
  require(0 < kept && kept <= experts && experts <= size(scores, 1) && size(*shares, 1) == kept,
          "the number of experts to choose is out of range");
  route(rows(scores, count), scale, gain(scales, layer, experts), experts, rows(*chosen, count),
        rows(*shares, count));
}

void mix_experts_op(FloatTable x, IntTable chosen, FloatTable shares, IntTables gate_up_places,
                    IntTables down_places, Int layer, Int count, ffi::RemainingArgs stacks,
                    int32_t first_down_stack, int32_t experts, bool gelu, bool bf16_dots,
                    Out<FloatTable> out) {
  const ExpertWeights weights{experts, parts_of(stacks, gate_up_places, layer, bf16_dots),
                              parts_of(stacks, down_places, layer, bf16_dots, first_down_stack)[0]};
  const int width = weights.gate_up[0].inputs();
  require(gated_outputs(weights.gate_up) == int64_t{experts} * weights.down.inputs() &&
              weights.down.outputs() == int64_t{experts} * width,
          "the weights do not split into experts");
  require(size(shares, 1) == size(chosen, 1), "the shares do not match the chosen experts");
  const auto picks = rows(chosen, count);
  for (int pick = 0; pick < picks.count * picks.width; ++pick) index(picks.data[pick], experts, "expert");
  mix_experts(rows(x, count, width), picks, rows(shares, count), weights, activation(gelu),
              rows(*out, count, width));
}

// Zeros that take no memory until they are written: the system supplies each of its pages at first use.
void new_pages_op(Out<ffi::AnyBuffer> pages) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(pages->untyped_data()),
                  end = begin + pages->size_bytes();
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = (begin + page - 1) / page * page,
                  last = end / page * page;
  const auto at = [](uintptr_t address) { return reinterpret_cast<char*>(address); };
#ifdef __linux__
  if (first < last && madvise(at(first), last - first, MADV_DONTNEED) == 0) {
    madvise(at(first), last - first, MADV_HUGEPAGE);
    std::fill(at(begin), at(first), 0);
    return std::fill(at(last), at(end), 0);
  }
#endif
  std::fill(at(begin), at(end), 0);
}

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

void rms_norm_op(FloatTable x, FloatTable gains, Int layer, Int count, float eps, Out<FloatTable> out) {
  const int width = size(x, 1);
  rms_norm(rows(x, count, width), gain(gains, layer, width), eps, rows(*out, count, width));
}

void layer_norm_op(FloatTable x, FloatTable gains, FloatTable biases, Int layer, Int count, float eps,
                   Out<FloatTable> out) {
  const int width = size(x, 1);
  require(gains.element_count() && biases.element_count(), "the norm has no weights");
  layer_norm(rows(x, count, width), gain(gains, layer, width), gain(biases, layer, width), eps,
             rows(*out, count, width));
}

void add_bias_op(FloatTable x, FloatTable biases, Int layer, Int count, bool gelu, Out<FloatTable> out) {
  require_in_place(x, out);
  require(biases.element_count(), "the bias is empty");
  add_bias(rows(x, count, size(x, 1)), gain(biases, layer, size(x, 1)), gelu);
}

void add_residual_op(FloatTable x, FloatTable update, FloatTable gains, Int layer, Int count, float eps,
                     Out<FloatTable> out) {
  const int width = size(x, 1);
  require_in_place(x, out);
  add_residual(rows(x, count, width), rows(update, count, width), gain(gains, layer, width), eps);
}

void rotations_op(Ints positions, Floats frequencies, Int count, Out<FloatTable> out) {
  rotations(per_row(positions, count), frequencies.typed_data(), rows(*out, count, 2 * size(frequencies, 0)));
}

void rotate_op(FloatTable qkv, FloatTable rotations, FloatTable query_gains, FloatTable key_gains, Int layer,
               Int count, int32_t kv_heads, int32_t head_size, bool normalises_values, float eps,
               Out<FloatTable> out) {
  const Heads heads = split_heads(qkv, kv_heads, head_size);
  require(size(rotations, 1) % 32 == 0 && size(rotations, 1) <= head_size,
          "the rotations do not fit the heads");
  require_in_place(qkv, out);
  rotate(rows(qkv, count), heads, rows(rotations, count), gain(query_gains, layer, heads.size),
         gain(key_gains, layer, heads.size), normalises_values, eps);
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

void attend_op(FloatTable qkv, Pages pages, IntTable page_tables, Ints sequences, Ints positions,
               Ints last_keys, Int count, Int layer, Int queries, int32_t window, float scale, bool stores,
               Out<FloatTable> out, Out<Pages> written) {
  require_in_place(pages, written);
  require(size(pages, 3) == 2 && size(pages, 4) == kPage, "the cache does not hold pages of keys and values");
  require(window >= 0, "the window is negative");
  index(value(queries), value(count) + 1, "query count");

  Heads heads = split_heads(qkv, stores ? size(pages, 2) : 0, size(pages, 5) - kScaleShorts);
  heads.kv = size(pages, 2);
  require(heads.kv > 0 && heads.queries % heads.kv == 0, "the queries do not share the keys evenly");
  const int64_t layer_size = pages.element_count() / size(pages, 0);
  const PagedCache cache{pages.typed_data() + index(value(layer), size(pages, 0), "layer") * layer_size,
                         {page_tables.typed_data(), size(page_tables, 0), size(page_tables, 1)},
                         per_row(sequences, count),
                         per_row(positions, count),
                         per_row(last_keys, count),
                         window};
  check_pages(cache, value(count), size(pages, 1));
  attend(rows(qkv, count), heads, cache, scale, rows(*out, queries, heads.queries * heads.size));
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
                     gain(rates, layer, heads),
                     gain(rate_biases, layer, heads),
                     gain(gains, layer, value_size),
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
template <auto kOp>
struct Guarded;
template <class... Args, void (*kOp)(Args...)>
struct Guarded<kOp> {
  static ffi::Error call(Args... args) try {
    kOp(args...);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
};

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

#define GEMMA_OP(name, binding)                                                    \
  GEMMA_EXPORT XLA_FFI_Error* gemma_##name(XLA_FFI_CallFrame* frame) {             \
    static auto* const handler = (binding).To(Guarded<name##_op>::call).release(); \
    return handler->Call(frame);                                                   \
  }

// clang-format off
GEMMA_OP(embed, (takes<Packed, Ints, Int>().Attr<float>("scale").Ret<FloatTable>()))
GEMMA_OP(linear, (takes<FloatTable, IntTables, Int, Int>().RemainingArgs()
    .Attr<int32_t>("stacks").Attr<bool>("bf16_dots").Ret<FloatTable>()))
GEMMA_OP(gated_linear, (takes<FloatTable, IntTables, Int, Int>().RemainingArgs()
    .Attr<int32_t>("stacks").Attr<bool>("gelu").Attr<bool>("bf16_dots").Ret<FloatTable>()))
GEMMA_OP(gate, (takes<FloatTable, FloatTable, Int>().Attr<int32_t>("activation").Ret<FloatTable>()))
GEMMA_OP(route, (takes<FloatTable, FloatTable, Int, Int>().Attr<float>("scale").Ret<IntTable>().Ret<FloatTable>()))
GEMMA_OP(mix_experts, (takes<FloatTable, IntTable, FloatTable, IntTables, IntTables, Int, Int>().RemainingArgs()
    .Attr<int32_t>("first_down_stack").Attr<int32_t>("experts").Attr<bool>("gelu")
    .Attr<bool>("bf16_dots").Ret<FloatTable>()))
GEMMA_OP(best_tokens, (takes<FloatTable, Packed, Packed, BitTable, Int>()
    .Attr<int32_t>("rescored").Attr<bool>("bf16_dots").Ret<IntTable>().Ret<FloatTable>()))
GEMMA_OP(rms_norm, (takes<FloatTable, FloatTable, Int, Int>().Attr<float>("eps").Ret<FloatTable>()))
GEMMA_OP(layer_norm, (takes<FloatTable, FloatTable, FloatTable, Int, Int>().Attr<float>("eps").Ret<FloatTable>()))
GEMMA_OP(add_bias, (takes<FloatTable, FloatTable, Int, Int>().Attr<bool>("gelu").Ret<FloatTable>()))
GEMMA_OP(add_residual, (takes<FloatTable, FloatTable, FloatTable, Int, Int>().Attr<float>("eps").Ret<FloatTable>()))
GEMMA_OP(rotations, (takes<Ints, Floats, Int>().Ret<FloatTable>()))
GEMMA_OP(rotate, (takes<FloatTable, FloatTable, FloatTable, FloatTable, Int, Int>()
    .Attr<int32_t>("kv_heads").Attr<int32_t>("head_size")
    .Attr<bool>("normalises_values").Attr<float>("eps").Ret<FloatTable>()))
GEMMA_OP(soft_cap, (takes<FloatTable, Int>().Attr<float>("cap").Ret<FloatTable>()))
GEMMA_OP(new_pages, (ffi::Ffi::Bind().Ret<ffi::AnyBuffer>()))
GEMMA_OP(attend, (takes<FloatTable, Pages, IntTable, Ints, Ints, Ints, Int, Int, Int>()
    .Attr<int32_t>("window").Attr<float>("scale").Attr<bool>("stores").Ret<FloatTable>().Ret<Pages>()))
GEMMA_OP(recur, (takes<FloatTable, FloatTable, FloatTable, FloatTables, FloatTable, FloatTable, FloatTable,
    FloatTables, IntTable, Ints, Ints, Int, Int, Int>().Attr<int32_t>("key_heads").Attr<int32_t>("key_size")
    .Attr<bool>("is_tiled").Attr<float>("eps").Ret<FloatTable>().Ret<FloatTables>()))
GEMMA_OP(edit, (takes<FloatTable, Ints, Ints, IntTable, FloatTables, Int, Int, Int>().Ret<FloatTable>()))
GEMMA_OP(capture, (takes<FloatTable, FloatTable, IntTable, Int, Int, Int>().Ret<FloatTable>()))
// clang-format on

}  // namespace gemma

// The kernels, free of XLA and of any model. ffi.cc checks their arguments and hands them to JAX.
//
// Every kernel keeps one rule: a row's result depends on that row alone. No sum is ever split or
// reordered by the number of rows or threads, so any batch gives the same bits.
#pragma once

#include <cstdint>
#include <vector>

#define GEMMA_EXPORT extern "C" __attribute__((visibility("default")))

namespace gemma {

constexpr int kPanel = 16;         // rows of a matrix that are stored, and multiplied, together
constexpr int kBlock = 32;         // columns that share a quantisation scale
constexpr int kInt8Columns = 128;  // and that do in the int8 precision
constexpr int kPage = 16;          // tokens in a page of the cache
constexpr int kScaleShorts = 2;    // the room for the scale of a key or a value

// The value is the size in bytes of what one panel stores together: `stored_columns` of them. No two may be
// equal, since that size is all that tells a stack's type. With r the row and k the column:
enum Precision : int {
  kBf16 = 1024,  // bfloat16 [k / 2][r][k % 2]
  kInt8 = 2112,  // values + 128 in uint8 [k / 4][r][k % 4], then float32 scales [r]. See int8.h
  kQ8 = 544,     // int8 [k / 4][r][k % 4], then float16 scales [r]
  kQ4 = 288,     // nibbles + 8 in uint8 [k / 8][r][k % 4], the low one first; then float16 scales [r]
  // GGUF's own blocks, as 32-bit words [word][r], with their float16 fields moved to the end as [field][r]:
  kQ4_1 = 320,
  kQ5_0 = 352,     // the nibbles, and then a word with the fifth bit of k in bit k / 4 of byte k % 4
  kQ5_1 = 384,     // likewise
  kMxFp4 = 272,    // the nibbles, and then the exponents as uint8 [r]
  kIq4_NL = 576,   // two blocks, since one has the size of kQ4
  kIq4_XS = 2208,  // this and the next with their scales as int8, after the values
  kQ3_K = 1824,
  kIq3_S = 1760,  // with the signs of each block placed as kQ5_0's fifth bits are
  kQ4_K = 2304,
  kQ5_K = 2816,
  kQ6_K = 3360,
};
constexpr Precision kPrecisions[] = {kBf16,   kInt8,   kQ8,   kQ4,    kQ4_1, kQ5_0, kQ5_1, kMxFp4,
                                     kIq4_NL, kIq4_XS, kQ3_K, kIq3_S, kQ4_K, kQ5_K, kQ6_K};

constexpr int stored_columns(Precision precision) {
  if (precision == kInt8) return kInt8Columns;
  if (precision == kIq4_NL) return 2 * kBlock;
  return precision > kBf16 ? 256 : kBlock;
}

// An (outputs, inputs) matrix, stored as [panels][blocks][precision].
struct Matrix {
  const uint8_t* data;
  int panels, blocks;
  Precision precision;
  bool takes_bf16_dots = false;  // if it is bf16, the activations are rounded to that too

  int outputs() const { return panels * kPanel; }
  int inputs() const { return blocks * stored_columns(precision); }
  int64_t panel_bytes() const { return int64_t{blocks} * precision; }
  const uint8_t* panel(int64_t index) const { return data + index * panel_bytes(); }
  // One of so many equal matrices that lie one above the other.
  Matrix share(int index, int count) const {
    return {panel(int64_t{index} * (panels / count)), panels / count, blocks, precision, takes_bf16_dots};
  }
};

// Row-major floats.
template <class T>
struct RowsOf {
  T* data;
  int count, width;

  T* operator[](int64_t row) const { return data + row * width; }
  operator RowsOf<const T>() const { return {data, count, width}; }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

// A LoRA adapter's update of a matrix is a sum of terms of this rank, each `up * down`.
constexpr int kLoraRank = kPanel;
struct LoraTerm {
  int32_t adapter;
  int32_t first_output, outputs;  // the panels that it adds to, with the matrix's parts end to end
  int32_t first_up;               // its panels in `Loras::up`
};

// What adapters add to one matrix. Both halves are panels of float16 [k][r].
struct Loras {
  const int32_t* adapters;  // [row]
  const LoraTerm* terms;
  int count;
  const float* scales;   // [term]
  const uint16_t* down;  // a panel for each term
  const uint16_t* up;
};

// formula.cc

// Norms, sums and the like, which are left for the kernel that reads their result to work out, row by row.
// Apart, each would be a job of its own, and every job makes all threads wait for the slowest.
struct Formula {
  // Each takes its arguments from a stack of rows, and leaves its result there. ops/formula.py has the same.
  enum Kind {
    kLoad,       // from the table `first`
    kAdd,        // two rows
    kJoin,       // two rows, end to end
    kGate,       // activation(the earlier row) * the later, where `number` is the `Activation`
    kRmsNorm,    // with the gain `first`, if any. `number` is the epsilon
    kLayerNorm,  // likewise, with the bias `second`
    kAddBias,    // `first`
    kActivate,     // where `number` is the `Activation`
    kScale,        // by `number`
    kMultiply,     // by the vector `first`
    kMultiplyAll,  // by first[0]
    kClip,         // between first[0] and second[0]
    kKinds
  };
  struct Step {
    Kind kind;
    int width;  // of its result
    const float *first = nullptr, *second = nullptr;
    float number = 0;
  };
  static constexpr int kDeepest = 8;

  int count;  // of rows
  std::vector<Step> steps;

  static Formula of(ConstRows x) { return {x.count, {{kLoad, x.width, x.data}}}; }
  static bool takes_two(Kind kind) { return kind == kAdd || kind == kJoin || kind == kGate; }

  int width() const { return steps.back().width; }
  // Valid until this thread's next call.
  const float* row(int index) const;
};

enum class Activation { kSilu, kGelu, kSigmoid, kExactGelu, kRelu };

// `out` may be one of the formula's tables.
void evaluate(const Formula& x, Rows out);

// linear.cc

// One layer's matrix. The outputs of each part follow those of the one before.
struct Linear {
  std::vector<Matrix> parts;
  Loras loras = {};

  int inputs() const { return parts[0].inputs(); }
  int outputs() const {
    int outputs = 0;
    for (const Matrix& part : parts) outputs += part.outputs();
    return outputs;
  }
};

// down(activation(gate) * up). The parts of `gate_up` are those two, or one whose panels alternate between
// them.
struct GatedMlp {
  Linear gate_up, down;
  Activation activation;
};

void embed(const Matrix& table, const int32_t* tokens, float scale, Rows out);
void linear(const Formula& x, const Linear& weights, Rows out);
void gated_mlp(const Formula& x, const GatedMlp& weights, Rows out);

// experts.cc

// The best `chosen.width` experts of each row, best first and ties by index. Their shares are the softmax of
// `scale` times their scores, each times its expert's scale.
void route(ConstRows scores, float scale, const float* expert_scales, int experts, RowsOf<int32_t> chosen,
           Rows shares);
// The sum of the chosen experts' MLPs, each times its share. A matrix holds all experts', one above the
// other.
void mix_experts(const Formula& x, RowsOf<const int32_t> chosen, ConstRows shares, const GatedMlp& weights,
                 int experts, Rows out);

// head.cc

// The `logits.width` best allowed tokens of each row, best first and ties by id; past the last, -infinity.
// `allowed` has a word for each panel and a bit for each token. `screen` ranks the panels of `head`, and the
// best `rescored` are computed exactly. With `head` as its own screen nothing is lost.
void best_tokens(ConstRows x, const Matrix& head, const Matrix& screen, RowsOf<const uint16_t> allowed,
                 int rescored, RowsOf<int32_t> tokens, Rows logits);

// rowwise.cc

struct Heads {
  int queries, kv, size;  // a row of qkv holds the query heads, then the key heads, then the value heads

  int count() const { return queries + 2 * kv; }
};

// RoPE on the query and key heads, each normalised first unless the gains are null. The value heads may be
// normalised too, without a gain. Only the first `rotations.width` of a head turn.
struct Turning {
  ConstRows rotations;
  const float *query_gain, *key_gain;
  bool normalises_values;
  float eps;

  void apply(Heads heads, int head, int row, float* x) const;
};

// Each row of `out` becomes the cosines, then the sines, of position * frequencies.
void rotations(const int32_t* positions, const float* frequencies, Rows out);
void rotate(Rows qkv, Heads heads, const Turning& turning);
// x = cap * tanh(x / cap), but minus infinity stays.
void soft_cap(Rows x, float cap);
// h += (h . u) * w, or |h| * w where `u` is null.
void edit(float* h, int width, const float* u, const float* w);

// attention.cc and self_attention.cc

// One layer's share of the cache, and where each row of the step belongs in it.
struct PagedCache {
  int16_t* pages;                     // [page][kv head], each a HeadPage
  RowsOf<const int32_t> page_tables;  // [sequence][position / kPage]
  const int32_t* sequences;           // [row]
  const int32_t* positions;           // [row]
  const int32_t* last_keys;           // [row]: at or after its position, and rising with it
  int window;                         // 0 sees every key

  int first_key(int position) const { return window && position >= window ? position - window + 1 : 0; }
};

// Stores the keys and values of every row of `qkv`, then attends for the first `out.count` of them. Rows
// that hold only queries store nothing, and read what another layer has stored.
void attend(ConstRows qkv, Heads heads, const PagedCache& cache, float scale, Rows out);

struct SelfAttention {
  Linear qkv, output;
  const float* qkv_bias;  // or null
  Heads heads;
  Turning turning;
  float scale;
  const float* gates;  // or null. The sigmoid of each row of them scales what its heads found
};

// The bits of `linear`, `rotate`, `attend` and `linear` again, in five jobs.
void self_attention(const Formula& x, const SelfAttention& weights, const PagedCache& cache, Rows out);

// sound.cc. The rows are those of one clip, in order, and zeros come before the first.

// log(floor + the magnitudes of a frame's spectrum times `filters`). A frame's width is a power of two, and
// `filters` has a row for each frequency up to half of that.
void log_mel(ConstRows frames, ConstRows filters, float floor, Rows out);
// Each column has a filter of its own, whose last tap meets the row itself.
void convolve(ConstRows x, ConstRows taps, Rows out);
// A row sees `by_distance.count` rows, at most 16: itself and those before it. Each key has the row of
// `by_distance` for its distance added to it, and scores are capped softly.
void attend_nearby(ConstRows qkv, ConstRows by_distance, int heads, float cap, Rows out);

// recurrence.cc

constexpr int kStateColumns = 32;  // of a head's state, that are stored together

// One layer of a gated DeltaNet.
struct DeltaNet {
  int key_heads, value_heads, key_size, value_size, taps;
  bool is_tiled;                     // value heads take the key heads in turn, rather than in runs
  const float* convolution;          // [channel][tap]
  const float *rates, *rate_biases;  // [value head]; the rates are negative
  const float* gain;                 // [value size]
  float eps;

  int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  int state_size() const { return value_heads * key_size * value_size + taps * channels(); }
};

// Where one sequence's state is. Each number names a slot, or is -1 for none.
struct StateTable {
  int32_t source, own;  // it is read from the first, or else starts from zeros, and is left in the second
  int32_t length;       // the tokens that the source has taken in
  struct {
    int32_t length, slot;
  } snapshots[2];
};

// A sequence's share of a step.
struct StateRun {
  StateTable table;
  int first_position;
  std::vector<int> rows;  // in the order of their positions
};

// A row of `mixed` holds the queries, keys, values and gates; `decays` and `writes` a number for each head.
void recur(ConstRows mixed, ConstRows decays, ConstRows writes, const DeltaNet& net,
           const std::vector<StateRun>& runs, Rows slots, Rows out);

}  // namespace gemma

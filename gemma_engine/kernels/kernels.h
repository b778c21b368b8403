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

// linear.cc

enum class Activation { kSilu, kGelu, kSigmoid };

void embed(const Matrix& table, const int32_t* tokens, float scale, Rows out);
// The outputs of each part follow those of the one before.
void linear(ConstRows x, const std::vector<Matrix>& parts, Rows out, const Loras& loras = {});
// out = activation(gate) * up. The parts are those two, or one matrix whose panels alternate between them.
void gated_linear(ConstRows x, const std::vector<Matrix>& parts, Activation activation, Rows out,
                  const Loras& loras = {});
void gate(ConstRows gates, ConstRows ups, Activation activation, Rows out);
// x += bias, and then GELU if it is asked for.
void add_bias(Rows x, const float* bias, bool gelu);

// experts.cc

// Each matrix holds those of all the experts, one above the other.
struct ExpertWeights {
  int count;
  std::vector<Matrix> gate_up;  // as for `gated_linear`
  Matrix down;
};

// The best `chosen.width` experts of each row, best first and ties by index. Their shares are the softmax of
// `scale` times their scores, each times its expert's scale.
void route(ConstRows scores, float scale, const float* expert_scales, int experts, RowsOf<int32_t> chosen,
           Rows shares);
// The sum of the chosen experts' gated MLPs, each times its share.
void mix_experts(ConstRows x, RowsOf<const int32_t> chosen, ConstRows shares, const ExpertWeights& weights,
                 Activation activation, Rows out);

// head.cc

// The `logits.width` best allowed tokens of each row, best first and ties by id; past the last, -infinity.
// `allowed` has a word for each panel and a bit for each token. `screen` ranks the panels of `head`, and the
// best `rescored` are computed exactly. With `head` as its own screen nothing is lost.
void best_tokens(ConstRows x, const Matrix& head, const Matrix& screen, RowsOf<const uint16_t> allowed,
                 int rescored, RowsOf<int32_t> tokens, Rows logits);

// rowwise.cc

struct Heads {
  int queries, kv, size;  // a row of qkv holds the query heads, then the key heads, then the value heads
};

void rms_norm(ConstRows x, const float* gain, float eps, Rows out);
void layer_norm(ConstRows x, const float* gain, const float* bias, float eps, Rows out);
// x += update, which is normalised first unless `gain` is null.
void add_residual(Rows x, ConstRows update, const float* gain, float eps);
// Each row of `out` becomes the cosines, then the sines, of position * frequencies.
void rotations(const int32_t* positions, const float* frequencies, Rows out);
// RoPE on the query and key heads, each normalised first unless the gains are null. The value heads may
// be normalised too, without a gain. Only the first `rotations.width` of a head turn.
void rotate(Rows qkv, Heads heads, ConstRows rotations, const float* query_gain, const float* key_gain,
            bool normalises_values, float eps);
// x = cap * tanh(x / cap), but minus infinity stays.
void soft_cap(Rows x, float cap);
// h += (h . u) * w, or |h| * w where `u` is null.
void edit(float* h, int width, const float* u, const float* w);

// attention.cc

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

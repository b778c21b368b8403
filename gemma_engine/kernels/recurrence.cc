// Gated DeltaNet. For each token, a head's state S becomes d S + k (b (v - d k S)), and the output is q S.
//
// Prompts go token by token too. The chunked form would be faster, but rounds by where the chunks fall.
//
// A slot holds each value head's S as [value / kStateColumns][key][kStateColumns], and then the last inputs
// of the convolution as [position % taps][channel].
#include <cmath>

#include "activations.h"
#include "elementary.h"
#include "pool.h"
#include "scratch.h"

namespace gemma {
namespace {

constexpr int kVecs = kStateColumns / Vec::kSize;
constexpr float kUnitEps = 1e-6f;

float exp_of(float x) { return exp(Vec::all(x)).parts[0][0]; }
float softplus(float x) { return x > 20 ? x : logarithm(1.0 + exp_of(x)); }

void scale(float* x, int size, float factor) {
  fill(x, size, [=](int i) { return Vec::load(x + i) * factor; });
}

// out = factors . (each row of some columns of S, as `row` gives it). Two sums hide the latency of adding.
template <class Row>
GEMMA_INLINE void weigh(const float* factors, int size, const Row& row, Vec (&out)[kVecs]) {
  Vec sums[2][kVecs] = {};
  for (int key = 0; key < size; key += 2) {
    GEMMA_UNROLL
    for (int i = 0; i < 2 * kVecs; ++i) {
      Vec& total = sums[i / kVecs][i % kVecs];
      total = fma(row(key + i / kVecs, i % kVecs), Vec::all(factors[key + i / kVecs]), total);
    }
  }
  for (int vec = 0; vec < kVecs; ++vec) out[vec] = sums[0][vec] + sums[1][vec];
}

// One key head of one sequence, with the value heads that share it.
class KeyHead {
 public:
  KeyHead(ConstRows mixed, const DeltaNet& net, const StateRun& run, Rows slots)
      : mixed_(mixed), net_(net), run_(run), slots_(slots), count_(run.rows.size()) {}

  void compute(int head, ConstRows decays, ConstRows writes, Rows out) const {
    const int size = net_.key_size, sharers = net_.value_heads / net_.key_heads;
    thread_local Scratch memory;
    const Rows queries{memory.get<float>(count_ * (2 * size + net_.value_size + 2)), count_, size};
    const Rows keys{queries[count_], count_, size}, values{keys[count_], count_, net_.value_size};
    const Rows rates{values[count_], count_, 2};
    convolve(head * size, queries);
    convolve((net_.key_heads + head) * size, keys);
    for (int t = 0; t < count_; ++t) {
      scale(queries[t], size, 1 / std::sqrt((dot(queries[t], queries[t], size) + kUnitEps) * size));
      scale(keys[t], size, 1 / std::sqrt(dot(keys[t], keys[t], size) + kUnitEps));
    }
    for (int sharer = 0; sharer < sharers; ++sharer) {
      const int own = net_.is_tiled ? sharer * net_.key_heads + head : head * sharers + sharer;
      convolve(2 * net_.key_heads * size + own * values.width, values);
      for (int t = 0; t < count_; ++t) {
        rates[t][0] = exp_of(net_.rates[own] * softplus(decays[run_.rows[t]][own] + net_.rate_biases[own]));
        rates[t][1] = 1 / (1 + exp_of(-writes[run_.rows[t]][own]));
      }
      for (int column = 0; column < values.width; column += kStateColumns)
        advance((own * values.width + column) * size, queries, keys, rates, column, values);
      for (int t = 0; t < count_; ++t) finish(values[t], own * values.width, run_.rows[t], out);
    }
  }

 private:
  // That part of the sequence's own slot, brought up from wherever its state was.
  float* resume(int offset, int size) const {
    const StateTable& table = run_.table;
    float* own = slots_[table.own] + offset;
    if (table.source < 0) std::fill_n(own, size, 0.f);
    if (table.source >= 0 && table.source != table.own) std::copy_n(slots_[table.source] + offset, size, own);
    return own;
  }

  void snapshot(int t, int offset, int size) const {
    for (const auto [length, slot] : run_.table.snapshots) {
      if (slot >= 0 && length == run_.first_position + t + 1)
        std::copy_n(slots_[run_.table.own] + offset, size, slots_[slot] + offset);
    }
  }

  // Of `out.width` channels, followed by SiLU.
  void convolve(int first, Rows out) const {
    const int taps = net_.taps, size = out.width, channels = net_.channels();
    const auto offset = [&](int tap) { return net_.state_size() - (taps - tap % taps) * channels + first; };
    thread_local Scratch memory;
    const Rows weights{memory.get<float>(taps * size), taps, size};
    for (int tap = 0; tap < taps; ++tap) {
      resume(offset(tap), size);
      for (int i = 0; i < size; ++i) weights[tap][i] = net_.convolution[(first + i) * taps + tap];
    }
    float* own = slots_[run_.table.own];
    for (int t = 0; t < count_; ++t) {
      const int position = run_.first_position + t;
      std::copy_n(mixed_[run_.rows[t]] + first, size, own + offset(position));
      std::fill_n(out[t], size, 0.f);
      for (int tap = 0; tap < taps; ++tap) {
        const float* input = own + offset(position + 1 + tap);
        for (int i = 0; i < size; i += Vec::kSize)
          fma(Vec::load(input + i), Vec::load(weights[tap] + i), Vec::load(out[t] + i)).store(out[t] + i);
      }
      fill(out[t], size, [&](int i) { return activate(Vec::load(out[t] + i), Activation::kSilu); });
      for (int tap = 0; tap < taps; ++tap) snapshot(t, offset(tap), size);
    }
  }

  // Takes some columns of S, which stay in the first-level cache, through all the tokens. Those columns of
  // `values` become the outputs.
  void advance(int offset, ConstRows queries, ConstRows keys, ConstRows rates, int column,
               Rows values) const {
    const int size = keys.width;
    float* state = resume(offset, size * kStateColumns);
    const auto at = [&](int key, int vec) { return state + key * kStateColumns + vec * Vec::kSize; };
    const auto stored = [&](int key, int vec) GEMMA_INLINE_LAMBDA { return Vec::load(at(key, vec)); };
    for (int t = 0; t < count_; ++t) {
      const float *key_of = keys[t], decay = rates[t][0];
      Vec change[kVecs], output[kVecs];
      const auto updated = [&](int key, int vec) GEMMA_INLINE_LAMBDA {
        const Vec entry = fma(change[vec], Vec::all(key_of[key]), stored(key, vec) * decay);
        entry.store(at(key, vec));
        return entry;
      };
      weigh(key_of, size, stored, change);
      for (int vec = 0; vec < kVecs; ++vec)
        change[vec] = (Vec::load(values[t] + column + vec * Vec::kSize) - change[vec] * decay) * rates[t][1];
      weigh(queries[t], size, updated, output);
      for (int vec = 0; vec < kVecs; ++vec) output[vec].store(values[t] + column + vec * Vec::kSize);
      snapshot(t, offset, size * kStateColumns);
    }
  }

  void finish(const float* x, int first, int row, Rows out) const {
    const float* gates = mixed_[row] + net_.channels() + first;
    float* to = out[row] + first;
    rms_norm(x, net_.value_size, net_.gain, net_.eps, to);
    fill(to, net_.value_size,
         [=](int i) { return Vec::load(to + i) * activate(Vec::load(gates + i), Activation::kSilu); });
  }

  ConstRows mixed_;
  const DeltaNet& net_;
  const StateRun& run_;
  Rows slots_;
  int count_;
};

}  // namespace

void recur(ConstRows mixed, ConstRows decays, ConstRows writes, const DeltaNet& net,
           const std::vector<StateRun>& runs, Rows slots, Rows out) {
  parallel_for(runs.size() * net.key_heads, [&](int index) {
    // By head first, so that each thread's range has a share of a long prompt.
    KeyHead(mixed, net, runs[index % runs.size()], slots).compute(index / runs.size(), decays, writes, out);
  });
}

}  // namespace gemma

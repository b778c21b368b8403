// A fixed workload that reaches every code path of the kernels in a few milliseconds. At start-up the
// chosen instruction set must agree on it with the portable one. Each kernel gets fresh inputs, so that
// rounding differences do not compound.
#include <numeric>
#include <random>
#include <vector>

#include "isa/common.h"
#include "kernels.h"
#include "pool.h"
#include "sampling.h"

namespace gemma {
namespace {

// How many float16 each row has at the end of what is stored together.
int half_fields(Precision precision) {
  for (Precision each : {kQ4_1, kQ5_1, kIq4_NL, kQ4_K, kQ5_K}) {
    if (precision == each) return 2;
  }
  return 1;
}

// A cache with one sequence, whose pages are in reverse.
class Sequence {
 public:
  Sequence(Heads heads, int pages)
      : pages_(pages * heads.kv * 2 * kPage * (heads.size + kScaleShorts)),
        table_(pages),
        sequences_(pages * kPage),
        positions_(pages * kPage) {
    std::iota(table_.rbegin(), table_.rend(), 0);
    std::iota(positions_.begin(), positions_.end(), 0);
  }

  PagedCache cache_from(int position, int window) {
    const int32_t* positions = &positions_[position];
    return {pages_.data(), {table_.data(), 1, int(table_.size())}, sequences_.data(), positions, positions,
            window};
  }

 private:
  std::vector<int16_t> pages_;
  std::vector<int32_t> table_, sequences_, positions_;
};

class SelfTest {
 public:
  std::vector<float> run(bool bf16_dots) {
    for (Precision precision : kPrecisions) {
      if (bf16_dots && precision != kBf16) continue;
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 15, 37}) products(precision, bf16_dots, rows);
      if (precision == kBf16 || precision == kQ8) products(precision, bf16_dots, 259);
    }
    if (bf16_dots) return std::move(results_);
    mlps();
    attention_with_products();
    for (int window : {0, 40}) {
      attention({6, 2, 32}, window);
      attention({1, 1, 144}, window);
    }
    rowwise();
    sound();
    recurrence();
    sampling();
    return std::move(results_);
  }

 private:
  struct Table {
    std::vector<float> values;
    int count, width;
    Rows rows() { return {values.data(), count, width}; }
  };

  Table random_table(int count, int width) {
    Table table{std::vector<float>(count * width), count, width};
    for (float& value : table.values) value = random_() % 2001 / 1000.f - 1;
    return table;
  }

  void keep(const Table& table) { results_.insert(results_.end(), table.values.begin(), table.values.end()); }

  std::vector<uint8_t> random_panels(Precision precision, int panels, int blocks) {
    std::vector<uint8_t> bytes(panels * blocks * precision);
    for (size_t at = 0; at < bytes.size(); at += 2) {
      const int from_end = precision - at % precision;
      uint16_t word = random_();
      if (precision == kBf16) {
        word = (word & 0x80ff) | 0x3e00;
      } else if (precision == kInt8) {  // within 32 of zero, so that no run is too long
        word = from_end > kPanel * 4 ? (word & 0x3f3f) + 0x6060 : at % 4 ? 0x3980 : word;
      } else if (precision == kMxFp4) {
        if (from_end <= kPanel) word = (word & 0x0303) | 0x7878;
      } else if (from_end <= half_fields(precision) * kPanel * 2) {
        word = (word & 0x83ff) | (precision > kBf16 ? 0 : 0x1c00);
      }
      write(&bytes[at], word);
    }
    return bytes;
  }

  void products(Precision precision, bool bf16_dots, int rows) {
    const int panels = 6, blocks = precision > kBf16 ? 1 : 3, best = 3;
    const std::vector<uint8_t> bytes = random_panels(precision, panels, blocks);
    const Matrix weights{bytes.data(), panels, blocks, precision, bf16_dots};
    Table x = random_table(rows, weights.inputs()), out = random_table(rows, weights.outputs());
    std::vector<uint16_t> halves(3 * kLoraRank * weights.inputs());
    for (uint16_t& half : halves) half = (random_() & 0x83ff) | 0x2c00;
    const float scales[] = {1, 0.3f, -2};
    const LoraTerm terms[] = {{1, 0, 3, 0}, {1, 2, 4, 1}, {2, 1, 5, 0}};
    std::vector<int32_t> adapters(rows);
    for (int32_t& adapter : adapters) adapter = random_() % 3;
    const Loras loras{adapters.data(), terms, 3, scales, halves.data(), halves.data()};
    linear(Formula::of(x.rows()), {{weights}, loras}, out.rows());
    keep(out);
    std::vector<int32_t> tokens(rows * best);
    std::vector<uint16_t> allowed(rows * panels, 0xffff);
    allowed[0] = 0;
    allowed[1] = 0x0f0f;
    out = random_table(rows, best);
    best_tokens(x.rows(), weights, weights, {allowed.data(), rows, panels}, best, {tokens.data(), rows, best},
                out.rows());
    keep(out);
    if (precision == kInt8) return;
    for (int32_t& token : tokens) token = random_() % weights.outputs();
    embed(weights, tokens.data(), 2, x.rows());
    keep(x);
  }

  // Not with rounded activations, where a second product would round the first one's last bits to
  // whole steps.
  void mlps() {
    const int count = 5, rows = 9, kept = 2, blocks = 5;  // which make two groups of columns
    const std::vector<uint8_t> gate_up = random_panels(kBf16, 4 * blocks * count, 1),
                               down = random_panels(kBf16, 2 * count, blocks);
    const Matrix all_gates_and_ups{gate_up.data(), 4 * blocks * count, 1, kBf16};
    const Matrix all_downs{down.data(), 2 * count, blocks, kBf16};
    Table x = random_table(rows, kBlock), shares = random_table(rows, kept), out = random_table(rows, kBlock);
    for (float& value : x.values) value /= 4;
    std::vector<int32_t> chosen(rows * kept);
    route(x.rows(), 2, out.values.data(), count, {chosen.data(), rows, kept}, shares.rows());
    const GatedMlp experts{{{all_gates_and_ups}}, {{all_downs}}, Activation::kGelu};
    mix_experts(Formula::of(x.rows()), {chosen.data(), rows, kept}, shares.rows(), experts, count,
                out.rows());
    keep(out);
    const std::vector<Matrix> apart{all_gates_and_ups.share(0, 2 * count),
                                    all_gates_and_ups.share(1, 2 * count)};
    gated_mlp(Formula::of(x.rows()), {{apart}, {{all_downs.share(0, count)}}, Activation::kSilu}, out.rows());
    keep(out);
  }

  // Its queries, keys and values are single weights, so that every CPU rounds the same numbers.
  void attention_with_products() {
    const Heads heads{4, 2, 32};
    const int rows = 150, pages = 10;
    const std::vector<uint8_t> qkv = random_panels(kBf16, 2 * heads.count(), 1);
    const std::vector<uint8_t> output = random_panels(kBf16, 2, heads.queries);
    Table x{std::vector<float>(rows * kBlock), rows, kBlock}, turns = random_table(rows, 32);
    for (int row = 0; row < rows; ++row) x.rows()[row][row % kBlock] = 4;
    Table gates = random_table(rows, heads.queries * heads.size), out = random_table(rows, kBlock);
    const SelfAttention weights{{{{qkv.data(), 2 * heads.count(), 1, kBf16}}},
                                {{{output.data(), 2, heads.queries, kBf16}}},
                                gates.values.data(),
                                heads,
                                {turns.rows(), nullptr, nullptr, false, 0},
                                0.1f,
                                gates.values.data()};
    Sequence sequence(heads, pages);
    self_attention(Formula::of(x.rows()), weights, sequence.cache_from(0, 0), out.rows());
    keep(out);
  }

  void attention(Heads heads, int window) {
    Sequence sequence(heads, 10);
    int first = 0;
    for (int rows : {141, 1, 5, 13}) {
      Table qkv = random_table(rows, (heads.queries + 2 * heads.kv) * heads.size);
      Table out = random_table(rows, heads.queries * heads.size);
      attend(qkv.rows(), heads, sequence.cache_from(first, window), 0.5f, out.rows());
      keep(out);
      first += rows;
    }
  }

  void sound() {
    Table x = random_table(7, 96), frames = random_table(7, 8), out = random_table(7, 32);
    Table weights = random_table(5, 32), taps = random_table(3, 96), convolved = x;
    attend_nearby(x.rows(), weights.rows(), 2, 3, out.rows());
    keep(out);
    convolve(x.rows(), taps.rows(), convolved.rows());
    keep(convolved);
    for (float& weight : weights.values) weight *= weight;
    log_mel(frames.rows(), weights.rows(), 0.001f, out.rows());
    keep(out);
  }

  void recurrence() {
    Table weights = random_table(1, 3 * 128), rates = random_table(2, 2);
    for (float& rate : rates.values) rate = -rate * rate;
    const float* given = weights.values.data();
    const DeltaNet net{1, 2, 32, 32, 3, false, given, rates.rows()[0], rates.rows()[1], given, 1e-6f};
    Table mixed = random_table(4, 192), gates = random_table(4, 2), out = random_table(4, 64);
    Table slots = random_table(2, net.state_size());
    const StateRun run{{-1, 0, 0, {{2, 1}, {0, -1}}}, 0, {3, 0, 1, 2}};
    recur(mixed.rows(), gates.rows(), gates.rows(), net, {run}, slots.rows(), out.rows());
    keep(out);
  }

  void rowwise() {
    const int32_t positions[] = {0, 7, 100000};
    Table x = random_table(3, 128), update = random_table(3, 128), gain = random_table(1, 128);
    Table turns = random_table(3, 32);
    const float *first = gain.values.data(), *second = update.values.data();
    const auto apply = [&](std::vector<Formula::Step> steps) {
      steps.insert(steps.begin(), {Formula::kLoad, x.width, x.values.data()});
      evaluate({x.count, steps}, x.rows());
    };
    const Formula::Step load{Formula::kLoad, x.width, second};
    apply({load, {Formula::kRmsNorm, x.width, first, nullptr, 1e-6f}, {Formula::kAdd, x.width}});
    rotations(positions, gain.values.data(), turns.rows());
    rotate(x.rows(), {2, 1, 32}, {turns.rows(), first, nullptr, true, 1e-6f});
    edit(x.rows()[0], x.width, update.rows()[0], gain.values.data());
    edit(x.rows()[1], x.width, nullptr, gain.values.data());
    keep(x);
    apply({load, {Formula::kGate, x.width, nullptr, nullptr, float(Activation::kGelu)}});
    soft_cap(x.rows(), 1.5f);
    keep(x);
    for (Activation activation : {Activation::kExactGelu, Activation::kRelu}) {
      apply({{Formula::kActivate, x.width, nullptr, nullptr, float(activation)}});
      keep(x);
    }
    for (int kind = Formula::kLayerNorm; kind < Formula::kKinds; ++kind) {
      apply({{Formula::Kind(kind), x.width, first, second, 0.5f}});
      keep(x);
    }
  }

  void sampling() {
    Table logits = random_table(4, 700);
    const int32_t history[] = {5, 600, 5, 77};
    int32_t best[4][3];
    SampledRow rows[4] = {};
    for (int i = 0; i < 4; ++i) {
      rows[i] = {logits.rows()[i],
                 nullptr,
                 logits.width,
                 3,
                 best[i],
                 0,
                 0,
                 nullptr,
                 nullptr,
                 history,
                 1,
                 4,
                 1.5f,
                 0.5f,
                 0.25f,
                 nullptr,
                 0.1 + 0.25 * i,
                 0.05,
                 i < 2 ? 1 : 0.5,
                 0.01,
                 i % 2 * 40,
                 0,
                 0};
    }
    sample(rows, 4);
    for (const SampledRow& row : rows) {
      results_.insert(results_.end(),
                      {float(row.log_total), float(row.best[2]), float(row.token), row.probability});
    }
  }

  std::minstd_rand random_;
  std::vector<float> results_;
};

}  // namespace
}  // namespace gemma

// The bf16 dots are apart, because some CPUs that agree on all else differ in those.
// The results stay valid until the next call on this thread.
GEMMA_EXPORT const float* gemma_self_test(bool bf16_dots, int64_t* count) {
  thread_local std::vector<float> results;
  const auto kept = gemma::keep_threads();
  results = gemma::SelfTest().run(bf16_dots);
  *count = results.size();
  return results.data();
}

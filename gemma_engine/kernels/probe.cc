// A fixed workload that reaches every code path of the kernels in a few milliseconds. At start-up the
// chosen instruction set must agree on it with the portable one. Each kernel gets fresh inputs, so that
// rounding differences do not compound.
#include <numeric>
#include <random>
#include <vector>

#include "isa/common.h"
#include "kernels.h"

namespace gemma {
namespace {

class Probe {
 public:
  std::vector<float> run() {
    for (Precision precision : {kBf16, kQ8, kQ4}) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 15, 259}) products(precision, rows);
    }
    for (int window : {0, 40}) {
      attention({6, 2, 32}, window);
      attention({1, 1, 64}, window);
    }
    rowwise();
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

  void products(Precision precision, int rows) {
    const int panels = 4, blocks = 3, best = 3;
    std::vector<uint8_t> bytes(panels * blocks * precision);
    for (size_t at = 0; at < bytes.size(); at += 2) {
      uint16_t word = random_();
      if (precision == kBf16) word = (word & 0x80ff) | 0x3e00;
      if (precision != kBf16 && at % precision >= size_t(precision - kScaleBytes))
        word = (word & 0x83ff) | 0x1c00;
      write(&bytes[at], word);
    }
    const Matrix weights{bytes.data(), panels, blocks, precision};
    Table x = random_table(rows, weights.inputs()), out = random_table(rows, weights.outputs());
    linear(x.rows(), weights, out.rows());
    keep(out);
    for (Activation activation : {Activation::kSilu, Activation::kGelu}) {
      out = random_table(rows, weights.outputs() / 2);
      gated_linear(x.rows(), weights, activation, out.rows());
      keep(out);
    }
    std::vector<int32_t> tokens(rows * best);
    std::vector<uint16_t> allowed(rows * panels, 0xffff);
    allowed[0] = 0;
    allowed[1] = 0x0f0f;
    out = random_table(rows, best);
    best_tokens(x.rows(), weights, weights, {allowed.data(), rows, panels}, best, {tokens.data(), rows, best},
                out.rows());
    keep(out);
    for (int32_t& token : tokens) token = random_() % weights.outputs();
    embed(weights, tokens.data(), 2, x.rows());
    keep(x);
  }

  void attention(Heads heads, int window) {
    const int pages = 10;
    std::vector<uint16_t> pool(pages * heads.kv * 2 * kPage * heads.size);
    std::vector<int32_t> page_table(pages), sequences(pages * kPage), positions(pages * kPage);
    std::iota(page_table.rbegin(), page_table.rend(), 0);
    std::iota(positions.begin(), positions.end(), 0);
    int first = 0;
    for (int rows : {141, 1, 5, 13}) {
      const PagedCache cache{
          pool.data(), {page_table.data(), 1, pages}, sequences.data(), &positions[first], window};
      Table qkv = random_table(rows, (heads.queries + 2 * heads.kv) * heads.size);
      Table out = random_table(rows, heads.queries * heads.size);
      attend(qkv.rows(), heads, cache, 0.5f, out.rows());
      keep(out);
      first += rows;
    }
  }

  void rowwise() {
    const int32_t positions[] = {0, 7, 100000};
    Table x = random_table(3, 128), update = random_table(3, 128), gain = random_table(1, 128);
    Table turns = random_table(3, 32);
    rms_norm(update.rows(), gain.values.data(), 1e-6f, x.rows());
    add_residual(x.rows(), update.rows(), gain.values.data(), 1e-6f);
    rotations(positions, gain.values.data(), turns.rows());
    rotate(x.rows(), {2, 1, 32}, turns.rows(), gain.values.data(), nullptr, 1e-6f);
    edit(x.rows()[0], x.width, update.rows()[0], gain.values.data());
    edit(x.rows()[1], x.width, nullptr, gain.values.data());
    keep(x);
  }

  std::minstd_rand random_;
  std::vector<float> results_;
};

}  // namespace
}  // namespace gemma

// The results stay valid until the next call on this thread.
GEMMA_EXPORT const float* gemma_probe(int64_t* count) {
  thread_local std::vector<float> results;
  results = gemma::Probe().run();
  *count = results.size();
  return results.data();
}

// The best few tokens of a row, without ever storing its logits. The k best tokens lie in the k panels
// with the highest peaks, so a first pass keeps one number a panel and a second recomputes the winners.
#include <cmath>
#include <functional>

#include "product.h"
#include "vec.h"

namespace gemma {
namespace {

// A score and its index in one integer, larger for the higher score and then for the lower index.
// NaN ranks first, so that the caller sees it.
class Ranked {
 public:
  Ranked(float score, int index) {
    const uint32_t bits = std::isnan(score) ? 0x7fc00000 : bit_cast<uint32_t>(score);
    key_ = uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | ~static_cast<uint32_t>(index);
  }

  int index() const { return ~static_cast<uint32_t>(key_); }
  float score() const {
    const uint32_t bits = key_ >> 32;
    return bit_cast<float>(bits & kSign ? bits ^ kSign : ~bits);
  }
  bool operator>(Ranked other) const { return key_ > other.key_; }

 private:
  static constexpr uint32_t kSign = 0x80000000;
  uint64_t key_;
};

// Moves the best `kept` of `count` to the front, in no order. Most fail one comparison with the worst kept.
void keep_best(Ranked* all, int count, int kept) {
  int held = 0;
  Ranked bar(-kInfinity, -1);
  for (int i = 0; i < count; ++i) {
    if (!(all[i] > bar)) continue;
    all[held++] = all[i];
    if (held < 3 * kept) continue;
    std::nth_element(all, all + kept - 1, all + held, std::greater<>());
    bar = all[kept - 1];
    held = kept;
  }
  std::nth_element(all, all + kept - 1, all + held, std::greater<>());
}

void mask(float* logits, uint16_t allowed) {
  if (allowed == 0xffff) return;
  for (int lane = 0; lane < kPanel; ++lane) logits[lane] = allowed >> lane & 1 ? logits[lane] : -kInfinity;
}

}  // namespace

void best_tokens(ConstRows x, const Matrix& head, const Matrix& screen, RowsOf<const uint16_t> allowed,
                 int rescored, RowsOf<int32_t> tokens, Rows logits) {
  thread_local Scratch quantised_input, peak_memory, candidate_memory;
  rescored = std::min(rescored, head.panels);

  // Rows are a cache line longer than they need be, or a panel's peaks would all fall in one cache set.
  const int stride = head.panels + 8;
  const RowsOf<Ranked> peaks{peak_memory.get<Ranked>(size_t(x.count) * stride), x.count, stride};
  const Product rough(x, screen, quantised_input);
  for_panels_and_rows(screen.panels, x.count, [&](int panel, int first, int count) {
    alignas(64) float sums[kProductRows * kPanel];
    int wanted = 0;
    for (int row = 0; row < count && !wanted; ++row) wanted = allowed[first + row][panel];
    if (wanted) rough.multiply(panel, first, count, sums);
    for (int row = 0; row < count; ++row) {
      mask(sums + row * kPanel, allowed[first + row][panel]);
      peaks[first + row][panel] = Ranked(largest(Vec::load(sums + row * kPanel)), panel);
    }
  });
  parallel_for(x.count, [&](int row) { keep_best(peaks[row], head.panels, rescored); });

  const int width = rescored * kPanel;
  const RowsOf<Ranked> candidates{candidate_memory.get<Ranked>(size_t(x.count) * width), x.count, width};
  const Product exact(x, head, quantised_input);
  parallel_for(x.count * rescored, [&](int task) {
    const int row = task / rescored, slot = task % rescored, panel = peaks[row][slot].index();
    alignas(64) float sums[kPanel];
    if (allowed[row][panel]) exact.multiply(panel, row, 1, sums);
    mask(sums, allowed[row][panel]);
    for (int lane = 0; lane < kPanel; ++lane) {
      candidates[row][slot * kPanel + lane] = Ranked(sums[lane], panel * kPanel + lane);
    }
  });
  parallel_for(x.count, [&](int row) {
    keep_best(candidates[row], width, logits.width);
    std::sort(candidates[row], candidates[row] + logits.width, std::greater<>());
    for (int rank = 0; rank < logits.width; ++rank) {
      tokens[row][rank] = candidates[row][rank].index();
      logits[row][rank] = candidates[row][rank].score();
    }
  });
}

}  // namespace gemma

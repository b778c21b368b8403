// Finding the best few of many scores.
#pragma once

#include <cmath>
#include <functional>

#include "vec.h"

namespace gemma {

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
inline void keep_best(Ranked* all, int count, int kept) {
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

inline void mask(float* logits, uint16_t allowed) {
  if (allowed == 0xffff) return;
  for (int lane = 0; lane < kPanel; ++lane) logits[lane] = allowed >> lane & 1 ? logits[lane] : -kInfinity;
}

}  // namespace gemma

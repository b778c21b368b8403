// Arm with the int8 matrix instruction: Graviton 3, Grace and later. It multiplies two rows by two outputs.
#pragma once

#include "arm.h"

namespace gemma::isa {

template <class Format>
class Tile : DotTile<Format> {
 public:
  using Input = OffsetInput<Format>;

  GEMMA_INLINE void accumulate(Format a, Format b, const Input* x, int rows, float* sums) const {
    const int paired = rows / 2 * 2;
    for (int lane = 0; paired && lane < kPanel; lane += kLanes) {
      const Quarter<Format> first = eights(a, lane), second = eights(b, lane);
      for (int row = 0; row < paired; row += 2) {
        int8x16_t both[kSteps / 2];  // eight columns of each row
        GEMMA_UNROLL
        for (int i = 0; i < kSteps / 2; ++i) {
          both[i] = vcombine_s8(vld1_s8(x[row].values + 8 * i), vld1_s8(x[row + 1].values + 8 * i));
        }
        multiply(first, both, x + row, sums + row * kPairSums + lane);
        multiply(second, both, x + row, sums + row * kPairSums + kPanel + lane);
      }
    }
    if (rows % 2) DotTile<Format>::accumulate(a, b, x + paired, 1, sums + paired * kPairSums);
  }

 private:
  // Each two steps become eight columns of outputs 0 and 1, and then of outputs 2 and 3.
  static GEMMA_INLINE Quarter<Format> eights(Format block, int lane) {
    Quarter<Format> weights(block, lane);
    GEMMA_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      const int32x4x2_t zipped =
          vzipq_s32(int32x4_t(weights.values[step]), int32x4_t(weights.values[step + 1]));
      weights.values[step] = int8x16_t(zipped.val[0]);
      weights.values[step + 1] = int8x16_t(zipped.val[1]);
    }
    return weights;
  }

  static GEMMA_INLINE void multiply(const Quarter<Format>& weights, const int8x16_t* both, const Input* x,
                                    float* sums) {
    constexpr int kEights = Format::kGroup / 8;
    GEMMA_UNROLL
    for (int group = 0; group < Input::kGroups; ++group) {
      int32x4_t low = vdupq_n_s32(0), high = low;  // [row][output]
      GEMMA_UNROLL
      for (int i = group * kEights; i < (group + 1) * kEights; ++i) {
        low = vmmlaq_s32(low, both[i], weights.values[2 * i]);
        high = vmmlaq_s32(high, both[i], weights.values[2 * i + 1]);
      }
      weights.add(vcombine_s32(vget_low_s32(low), vget_low_s32(high)), group, x[0], sums);
      weights.add(vcombine_s32(vget_high_s32(low), vget_high_s32(high)), group, x[1], sums + kPairSums);
    }
  }
};

}  // namespace gemma::isa

// The layers that read a packed matrix.
#include "product.h"
#include "vec.h"

namespace gemma {
namespace {

thread_local Scratch quantised_input;

template <Precision kPrecision>
void unpack_row(const uint8_t* block, int row, float scale, float* out) {
  if constexpr (kPrecision == kBf16) {
    for (int k = 0; k < kBlock; ++k) {
      const uint32_t bits = read<uint16_t>(block + k / 2 * 64 + row * 4 + k % 2 * 2);
      out[k] = bit_cast<float>(bits << 16) * scale;
    }
  } else {
    float scales[kPanel];
    Vec::load(block_scales<kPrecision>(block)).store(scales);
    for (int k = 0; k < kBlock; ++k) out[k] = block_value<kPrecision>(block, row, k) * scales[row] * scale;
  }
}

// Both activations are x * sigmoid(z): tanh GELU has z = 2 sqrt(2 / pi) (x + 0.044715 x^3).
Vec activate(Vec x, Activation activation) {
  const Vec minus_z = activation == Activation::kGelu
                          ? x * fma(x * x, Vec::all(-0.0713548163f), Vec::all(-1.59576912f))
                          : x * -1.f;
  return x / (Vec::all(1) + exp(minus_z));
}

}  // namespace

void embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) {
  const auto unpack = table.precision == kQ8   ? unpack_row<kQ8>
                      : table.precision == kQ4 ? unpack_row<kQ4>
                                               : unpack_row<kBf16>;
  parallel_for(out.count, [&](int row) {
    const uint8_t* panel = table.panel(tokens[row] / kPanel);
    for (int block = 0; block < table.blocks; ++block) {
      unpack(panel + block * table.precision, tokens[row] % kPanel, scale, out[row] + block * kBlock);
    }
  });
}

void linear(ConstRows x, const Matrix& weights, Rows out) {
  const Product product(x, weights, quantised_input);
  for_panels_and_rows(weights.panels, x.count, [&](int panel, int first, int count) {
    alignas(64) float sums[kProductRows * kPanel];
    product.multiply(panel, first, count, sums);
    for (int row = 0; row < count; ++row)
      Vec::load(sums + row * kPanel).store(out[first + row] + panel * kPanel);
  });
}

void gated_linear(ConstRows x, const Matrix& weights, Activation activation, Rows out) {
  const Product product(x, weights, quantised_input);
  for_panels_and_rows(weights.panels / 2, x.count, [&](int pair, int first, int count) {
    alignas(64) float gate[kProductRows * kPanel], up[kProductRows * kPanel];
    product.multiply(2 * pair, first, count, gate);
    product.multiply(2 * pair + 1, first, count, up);
    for (int row = 0; row < count; ++row) {
      const Vec gated = activate(Vec::load(gate + row * kPanel), activation) * Vec::load(up + row * kPanel);
      gated.store(out[first + row] + pair * kPanel);
    }
  });
}

}  // namespace gemma

#include "product.h"

#include "vec.h"

namespace gemma {
namespace {

constexpr int kPrefetchDistance = 2048;

QuantisedBlock quantise(const float* x) {
  // Compared as integers, NaN is the largest, and so reaches the result through the scale.
  int32_t peak_bits = 0;
  for (int k = 0; k < kBlock; ++k) peak_bits = std::max(peak_bits, bit_cast<int32_t>(x[k]) & 0x7fffffff);
  const float peak = bit_cast<float>(peak_bits), inverse = peak > 1e-30f ? 127 / peak : 0;

  QuantisedBlock block;
  block.scale = peak / 127;
  block.sum = 0;
  for (int k = 0; k < kBlock; ++k) block.values[k] = bit_cast<uint32_t>(x[k] * inverse + kRounder);
  for (int k = 0; k < kBlock; ++k) block.sum += block.values[k];
  return block;
}

template <class Kernel>
const void* quantise_rows(ConstRows x, Scratch& scratch) {
  using Input = typename Kernel::Input;
  const size_t blocks = x.width / kBlock;
  Input* inputs = scratch.get<Input>(blocks * x.count);
  parallel_for(x.count, [&](int row) {
    for (size_t block = 0; block < blocks; ++block) {
      new (inputs + block * x.count + row) Input(quantise(x[row] + block * kBlock));
    }
  });
  return inputs;
}

template <class Kernel, Precision kPrecision>
void multiply_quantised(const uint8_t* panel, int blocks, const void* inputs, int stride, int first,
                        int count, float* sums) {
  const auto* x = static_cast<const typename Kernel::Input*>(inputs) + first;
  for (int row = 0; row < count; ++row) Vec::all(0).store(sums + row * kPanel);
  for (size_t block = 0; block < static_cast<size_t>(blocks); ++block) {
    prefetch<kPrecision>(panel + block * kPrecision, kPrefetchDistance);
    Kernel::accumulate(panel + block * kPrecision, x + block * stride, count, sums);
  }
}

template <int kRows>
void multiply_bf16(const uint8_t* panel, ConstRows x, float* sums) {
  Vec totals[kRows] = {};
  for (int k = 0; k < x.width; k += 2, panel += 64) {
    prefetch<64>(panel, kPrefetchDistance);
    const Vec first = Vec::load_bf16<0>(panel);
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) totals[row] = fma(first, Vec::all(x[row][k]), totals[row]);
    const Vec second = Vec::load_bf16<1>(panel);
    GEMMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      totals[row] = fma(second, Vec::all(x[row][k + 1]), totals[row]);
    }
  }
  GEMMA_UNROLL
  for (int row = 0; row < kRows; ++row) totals[row].store(sums + row * kPanel);
}

}  // namespace

Product::Product(ConstRows x, const Matrix& weights, Scratch& scratch) : x_(x), weights_(weights) {
  if (weights.precision == kQ8) quantised_ = quantise_rows<isa::Q8>(x, scratch);
  if (weights.precision == kQ4) quantised_ = quantise_rows<isa::Q4>(x, scratch);
}

void Product::multiply(int panel, int first, int count, float* sums) const {
  const uint8_t* data = weights_.panel(panel);
  switch (weights_.precision) {
    case kQ8:
      return multiply_quantised<isa::Q8, kQ8>(data, weights_.blocks, quantised_, x_.count, first, count,
                                              sums);
    case kQ4:
      return multiply_quantised<isa::Q4, kQ4>(data, weights_.blocks, quantised_, x_.count, first, count,
                                              sums);
    case kBf16:
      return for_row_tiles(count, [&](auto rows, int row) {
        multiply_bf16<rows>(data, {x_[first + row], rows, x_.width}, sums + row * kPanel);
      });
  }
}

}  // namespace gemma

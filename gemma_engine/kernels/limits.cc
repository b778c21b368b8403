// The machine's two limits, which benchmarks compare the kernels with, and a product to time a variant by.
#include "pool.h"
#include "vec.h"

using namespace gemma;

constexpr int kChunk = 1 << 18;  // floats

// This is dealt out as the reading is, so each page comes from the node that will read it.
GEMMA_EXPORT void gemma_write_memory(float* data, int64_t bytes) {
  const auto kept = keep_threads();
  parallel_for(bytes / sizeof(float) / kChunk,
               [&](int64_t chunk) { std::fill_n(data + chunk * kChunk, kChunk, 1.f); });
}

// Reads `bytes` once, on all threads.
GEMMA_EXPORT void gemma_read_memory(const float* data, int64_t bytes) {
  const auto kept = keep_threads();
  constexpr int kStreams = 4;  // a core reads several streams faster than one
  parallel_for(bytes / sizeof(float) / kChunk, [&](int64_t chunk) {
    Vec total = Vec::all(0);
    for (int i = 0; i < kChunk / kStreams; i += Vec::kSize) {
      for (int stream = 0; stream < kStreams; ++stream) {
        const float* from = data + chunk * kChunk + stream * (kChunk / kStreams) + i;
        prefetch<64, kSecondLevel>(from, 2048);
        total = total + Vec::load(from);
      }
    }
    [[maybe_unused]] volatile float kept = sum(total);
  });
}

// Multiplies and adds in registers, on all threads, and returns how many times it did.
GEMMA_EXPORT int64_t gemma_multiply_add(int tasks, float factor) {
  const auto kept = keep_threads();
  constexpr int kRounds = 1 << 14;
  parallel_for(tasks, [&](int task) {
    Vec sums[isa::kTileSums];
    const Vec step = Vec::all(factor);
    GEMMA_UNROLL
    for (int row = 0; row < isa::kTileSums; ++row) {
      sums[row] = Vec::of([&](int part) { return float(task + row * Vec::kParts + part) - Vec::Floats{}; });
    }
    for (int round = 0; round < kRounds; ++round) {
      GEMMA_UNROLL
      for (Vec& total : sums) total = fma(total, step, step);
    }
    GEMMA_UNROLL
    for (Vec& total : sums) [[maybe_unused]]
      volatile float kept = sum(total);
  });
  return int64_t{tasks} * kRounds * isa::kTileSums * Vec::kSize;
}

// Multiplies `rows` rows by a q8 matrix that the caches hold, and returns the multiply-adds.
GEMMA_EXPORT int64_t gemma_multiply_q8(int rows) {
  const auto kept = keep_threads();
  constexpr int kSize = 512;
  const std::vector<uint8_t> bytes(kSize / kPanel * kSize / kBlock * kQ8, 0x20);
  std::vector<float> x(rows * kSize, 1), out(rows * kSize);
  const Matrix weights{bytes.data(), kSize / kPanel, kSize / kBlock, kQ8};
  for (int round = 0; round < 4; ++round)
    linear(Formula::of({x.data(), rows, kSize}), {{weights}}, {out.data(), rows, kSize});
  return int64_t{4} * rows * kSize * kSize;
}

// The machine's two limits, which benchmarks compare the kernels with.
#include "pool.h"
#include "vec.h"

using namespace gemma;

// Reads `bytes` once, on all threads.
GEMMA_EXPORT void gemma_read_memory(const float* data, int64_t bytes) {
  constexpr int kChunk = 1 << 14;
  parallel_for(bytes / sizeof(float) / kChunk, [&](int64_t chunk) {
    Vec total = Vec::all(0);
    for (int i = 0; i < kChunk; i += Vec::kSize) {
      prefetch<64>(data + chunk * kChunk + i, 2048);
      total = total + Vec::load(data + chunk * kChunk + i);
    }
    [[maybe_unused]] volatile float kept = sum(total);
  });
}

// Multiplies and adds in registers, on all threads, and returns how many times it did.
GEMMA_EXPORT int64_t gemma_multiply_add(int tasks, float factor) {
  constexpr int kRounds = 1 << 14;
  parallel_for(tasks, [&](int task) {
    Vec sums[isa::kTileRows];
    const Vec step = Vec::all(factor);
    GEMMA_UNROLL
    for (int row = 0; row < isa::kTileRows; ++row) {
      sums[row] = Vec::of([&](int part) { return float(task + row * Vec::kParts + part) - Vec::Floats{}; });
    }
    for (int round = 0; round < kRounds; ++round) {
      GEMMA_UNROLL
      for (Vec& total : sums) total = fma(step, step, total);
    }
    GEMMA_UNROLL
    for (Vec& total : sums) [[maybe_unused]] volatile float kept = sum(total);
  });
  return int64_t{tasks} * kRounds * isa::kTileRows * Vec::kSize;
}

// What only an audio tower needs. A library's FFT and logarithm would round differently on different CPUs.
#include <algorithm>

#include "activations.h"
#include "elementary.h"
#include "pool.h"
#include "scratch.h"

namespace gemma {
namespace {

using Turns = std::vector<std::pair<double, double>>;  // the cosine and sine of each step of half a circle

// Doubles, since a loud frame's quiet frequencies lie below the rounding of floats.
void transform(const float* frame, int size, const Turns& turns, double* real, double* imaginary) {
  for (int i = 0, reversed = 0; i < size; ++i) {
    real[reversed] = frame[i];
    imaginary[reversed] = 0;
    int bit = size / 2;
    for (; reversed & bit; bit /= 2) reversed ^= bit;
    reversed |= bit;
  }
  for (int half = 1; half < size; half *= 2) {
    for (int step = 0; step < half; ++step) {
      const auto [cos, sin] = turns[step * (size / 2 / half)];
      for (int even = step, odd = step + half; even < size; even += 2 * half, odd += 2 * half) {
        const double turned_real = real[odd] * cos + imaginary[odd] * sin;
        const double turned_imaginary = imaginary[odd] * cos - real[odd] * sin;
        real[odd] = real[even] - turned_real;
        imaginary[odd] = imaginary[even] - turned_imaginary;
        real[even] += turned_real;
        imaginary[even] += turned_imaginary;
      }
    }
  }
}

// sums += factor * x
GEMMA_INLINE void add_scaled(float* sums, int size, float factor, const float* x) {
  fill(sums, size, [=](int i) { return fma(Vec::all(factor), Vec::load(x + i), Vec::load(sums + i)); });
}

}  // namespace

void log_mel(ConstRows frames, ConstRows filters, float floor, Rows out) {
  const int size = frames.width;
  Turns turns(size / 2);
  for (int step = 0; step < size / 2; ++step) turns[step] = cos_sin(6.283185307179586 * step / size);
  parallel_for(out.count, [&](int row) {
    thread_local Scratch memory;
    double *real = memory.get<double>(2 * size), *imaginary = real + size;
    transform(frames[row], size, turns, real, imaginary);
    std::fill_n(out[row], out.width, floor);
    for (int i = 0; i < filters.count; ++i)
      add_scaled(out[row], out.width, std::sqrt(real[i] * real[i] + imaginary[i] * imaginary[i]), filters[i]);
    for (int i = 0; i < out.width; ++i) out[row][i] = logarithm(out[row][i]);
  });
}

void convolve(ConstRows x, ConstRows taps, Rows out) {
  parallel_for(out.count, [&](int row) {
    fill(out[row], out.width, [&](int i) {
      Vec total = Vec::all(0);
      for (int back = 0; back < std::min(taps.count, row + 1); ++back)
        total = fma(Vec::load(taps[taps.count - 1 - back] + i), Vec::load(x[row - back] + i), total);
      return total;
    });
  });
}

void attend_nearby(ConstRows qkv, ConstRows by_distance, int heads, float cap, Rows out) {
  const int size = out.width / heads;
  parallel_for(out.count, [&](int row) {
    const int seen = std::min(by_distance.count, row + 1);
    for (int first = 0; first < out.width; first += size) {
      const float* query = qkv[row] + first;
      float weights[Vec::kSize] = {};
      for (int back = 0; back < seen; ++back) {
        const float* key = qkv[row - back] + out.width + first;
        weights[back] = dot(query, key, size) + dot(query, by_distance[back] + first, size);
      }
      soft_capped(Vec::load(weights), cap).store(weights);
      std::fill(weights + seen, weights + Vec::kSize, -kInfinity);
      const Vec shares = exp(Vec::load(weights) - Vec::all(largest(Vec::load(weights))));
      (shares * (1 / sum(shares))).store(weights);

      std::fill_n(out[row] + first, size, 0.f);
      for (int back = 0; back < seen; ++back)
        add_scaled(out[row] + first, size, weights[back], qkv[row - back] + 2 * out.width + first);
    }
  });
}

}  // namespace gemma

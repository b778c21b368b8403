// RoPE, caps and edits: cheap, but XLA would choose their order of summation by batch size.
#include "activations.h"
#include "elementary.h"
#include "pool.h"

namespace gemma {

void rotations(const int32_t* positions, const float* frequencies, Rows out) {
  const int half = out.width / 2;
  parallel_for(out.count, [&](int row) {
    for (int i = 0; i < half; ++i) {
      const auto [cos, sin] =
          cos_sin(positions[row] * frequencies[i]);  // rounded to a float, as in transformers
      out[row][i] = cos;
      out[row][half + i] = sin;
    }
  });
}

void Turning::apply(Heads heads, int head, int row, float* x) const {
  if (head >= heads.queries + heads.kv) {
    if (normalises_values) rms_norm(x, heads.size, nullptr, eps, x);
    return;
  }
  if (const float* gain = head < heads.queries ? query_gain : key_gain) rms_norm(x, heads.size, gain, eps, x);
  const int half = rotations.width / 2;
  for (int i = 0; i < half; i += Vec::kSize) {
    const Vec first = Vec::load(x + i), second = Vec::load(x + half + i);
    const Vec cos = Vec::load(rotations[row] + i), sin = Vec::load(rotations[row] + half + i);
    (first * cos - second * sin).store(x + i);
    (second * cos + first * sin).store(x + half + i);
  }
}

void rotate(Rows qkv, Heads heads, const Turning& turning) {
  parallel_for(qkv.count, [&](int row) {
    for (int head = 0; head < heads.count(); ++head)
      turning.apply(heads, head, row, qkv[row] + head * heads.size);
  });
}

void soft_cap(Rows x, float cap) {
  constexpr int kPiece = 16384;  // so that threads share even one row of a large vocabulary
  const int pieces = (x.width + kPiece - 1) / kPiece;
  parallel_for(x.count * pieces, [&](int index) {
    float* row = x[index / pieces];
    for (int i = index % pieces * kPiece, end = std::min(x.width, i + kPiece); i < end; i += Vec::kSize) {
      const Vec raw = Vec::load(row + i);
      min(soft_capped(raw, cap), raw + Vec::all(std::numeric_limits<float>::max())).store(row + i);
    }
  });
}

void edit(float* h, int width, const float* u, const float* w) {
  const Vec amount = Vec::all(u ? dot(h, u, width) : std::sqrt(dot(h, h, width)));
  for (int i = 0; i < width; i += Vec::kSize) fma(amount, Vec::load(w + i), Vec::load(h + i)).store(h + i);
}

}  // namespace gemma

// Norms, the residual sum, RoPE, caps and edits: cheap, but XLA would choose their order of summation by
// batch size.
#include <cmath>

#include "elementary.h"
#include "pool.h"
#include "vec.h"

namespace gemma {
namespace {

float dot(const float* a, const float* b, int size) {
  Vec total = Vec::all(0);
  for (int i = 0; i < size; i += Vec::kSize) total = fma(Vec::load(a + i), Vec::load(b + i), total);
  return sum(total);
}

float inverse_rms(const float* x, int size, float eps) { return 1 / std::sqrt(dot(x, x, size) / size + eps); }

// A vector with RMSNorm applied as it is read, or as it is if there is no gain.
class Normalised {
 public:
  Normalised(const float* x, int size, const float* gain, float eps) : x_(x), gain_(gain) {
    if (gain) inverse_rms_ = inverse_rms(x, size, eps);
  }

  Vec at(int i) const {
    return gain_ ? Vec::load(x_ + i) * inverse_rms_ * Vec::load(gain_ + i) : Vec::load(x_ + i);
  }

 private:
  const float *x_, *gain_;
  float inverse_rms_ = 1;
};

}  // namespace

void rms_norm(ConstRows x, const float* gain, float eps, Rows out) {
  parallel_for(x.count, [&](int row) {
    const Normalised normalised(x[row], x.width, gain, eps);
    for (int i = 0; i < x.width; i += Vec::kSize) normalised.at(i).store(out[row] + i);
  });
}

void layer_norm(ConstRows x, const float* gain, const float* bias, float eps, Rows out) {
  parallel_for(x.count, [&](int row) {
    Vec total = Vec::all(0);
    for (int i = 0; i < x.width; i += Vec::kSize) total = total + Vec::load(x[row] + i);
    const Vec mean = Vec::all(sum(total) / x.width);
    for (int i = 0; i < x.width; i += Vec::kSize) (Vec::load(x[row] + i) - mean).store(out[row] + i);
    const Normalised centred(out[row], x.width, gain, eps);
    for (int i = 0; i < x.width; i += Vec::kSize) (centred.at(i) + Vec::load(bias + i)).store(out[row] + i);
  });
}

void add_residual(Rows x, ConstRows update, const float* gain, float eps) {
  parallel_for(x.count, [&](int row) {
    const Normalised normalised(update[row], x.width, gain, eps);
    for (int i = 0; i < x.width; i += Vec::kSize)
      (Vec::load(x[row] + i) + normalised.at(i)).store(x[row] + i);
  });
}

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

void rotate(Rows qkv, Heads heads, ConstRows rotations, const float* query_gain, const float* key_gain,
            bool normalises_values, float eps) {
  const int half = rotations.width / 2;
  parallel_for(qkv.count, [&](int row) {
    for (int head = 0; head < heads.queries + heads.kv; ++head) {
      float* x = qkv[row] + head * heads.size;
      const Normalised normalised(x, heads.size, head < heads.queries ? query_gain : key_gain, eps);
      for (int i = 0; i < half; i += Vec::kSize) {
        const Vec first = normalised.at(i), second = normalised.at(half + i);
        const Vec cos = Vec::load(rotations[row] + i), sin = Vec::load(rotations[row] + half + i);
        (first * cos - second * sin).store(x + i);
        (second * cos + first * sin).store(x + half + i);
      }
      for (int i = 2 * half; i < heads.size; i += Vec::kSize) normalised.at(i).store(x + i);
    }
    for (int head = 0; normalises_values && head < heads.kv; ++head) {
      float* x = qkv[row] + (heads.queries + heads.kv + head) * heads.size;
      const float factor = inverse_rms(x, heads.size, eps);
      for (int i = 0; i < heads.size; i += Vec::kSize) (Vec::load(x + i) * factor).store(x + i);
    }
  });
}

void soft_cap(Rows x, float cap) {
  constexpr int kPiece = 16384;  // so that threads share even one row of a large vocabulary
  const int pieces = (x.width + kPiece - 1) / kPiece;
  parallel_for(x.count * pieces, [&](int index) {
    float* row = x[index / pieces];
    for (int i = index % pieces * kPiece, end = std::min(x.width, i + kPiece); i < end; i += Vec::kSize) {
      const Vec raw = Vec::load(row + i);
      const Vec capped = Vec::all(cap) - Vec::all(2 * cap) / (exp(raw * (2 / cap)) + Vec::all(1));
      min(capped, raw + Vec::all(std::numeric_limits<float>::max())).store(row + i);
    }
  });
}

void edit(float* h, int width, const float* u, const float* w) {
  const Vec amount = Vec::all(u ? dot(h, u, width) : std::sqrt(dot(h, h, width)));
  for (int i = 0; i < width; i += Vec::kSize) fma(amount, Vec::load(w + i), Vec::load(h + i)).store(h + i);
}

}  // namespace gemma

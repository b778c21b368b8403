// Temperature, then top-k, then top-p, then min-p, as in transformers. Each row is one thread's work.
//
// Nothing here sorts a vocabulary. The best k are found through the peaks of short chunks, and a nucleus is
// never formed: a token is drawn from all, and drawn again from those above it if it turns out to lie
// outside.
#include "sampling.h"

#include <numeric>
#include <vector>

#include "elementary.h"
#include "pool.h"
#include "ranked.h"
#include "scratch.h"

namespace gemma {
namespace {

constexpr int kChunk = 256;

// A copy of one row, padded with minus infinity to whole chunks.
class Logits {
 public:
  Logits(const float* logits, int count) : count_(count), chunks_((count + kChunk - 1) / kChunk) {
    thread_local Scratch memory;
    values_ = memory.get<float>(chunks_ * (kChunk + 1));
    peaks_ = values_ + chunks_ * kChunk;
    Vec nans = Vec::all(0);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int length = std::min(kChunk, count - chunk * kChunk);
      prefetch<kChunk * sizeof(float)>(logits + chunk * kChunk, 4096);
      std::fill(std::copy_n(logits + chunk * kChunk, length, at(chunk)), at(chunk + 1), -kInfinity);
      for (int i = 0; i < kChunk; i += Vec::kSize) nans = nans + max(Vec::all(0), Vec::load(at(chunk) + i));
      find_peak(chunk);
    }
    has_nan_ = std::isnan(sum(nans));
  }

  bool is_finite() const { return !has_nan_ && std::isfinite(peak()); }
  float peak() const { return *std::max_element(peaks_, peaks_ + chunks_); }

  template <class Change>
  void change(int token, const Change& change) {
    const bool was_peak = values_[token] == peaks_[token / kChunk];
    values_[token] = change(values_[token]);
    if (was_peak || values_[token] > peaks_[token / kChunk]) find_peak(token / kChunk);
  }

  void allow_only(const uint16_t* allowed) {
    for (int i = 0; i < count_; i += kPanel) mask(values_ + i, allowed[i / kPanel]);
    for (int chunk = 0; chunk < chunks_; ++chunk) find_peak(chunk);
  }

  // Best first, and ties by id. The k best are no worse than the k-th best of the chunks' peaks.
  std::vector<Ranked> best(int k) const {
    k = std::min(k, count_);
    std::vector<float> peaks(peaks_, peaks_ + chunks_);
    float bar = -kInfinity;
    if (k <= chunks_) {
      std::nth_element(peaks.begin(), peaks.begin() + k - 1, peaks.end(), std::greater<>());
      bar = peaks[k - 1];
    }
    std::vector<Ranked> found;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (peaks_[chunk] < bar) continue;
      for (int token = chunk * kChunk; token < std::min(count_, (chunk + 1) * kChunk); ++token) {
        if (values_[token] >= bar) found.emplace_back(values_[token], token);
      }
    }
    keep_best(found.data(), found.size(), k);
    found.erase(found.begin() + k, found.end());
    std::sort(found.begin(), found.end(), std::greater<>());
    return found;
  }

  double log_total() const {
    const float top = peak();
    double total = 0;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      total += sum_of(chunk, [&](float* logits) { return exp(Vec::load(logits) - Vec::all(top)); });
    }
    return top + logarithm(total);
  }

  // Overwrites the logits with weights, of which the best is 1.
  int draw(const SampledRow& row, float& probability) {
    const Vec top = Vec::all(peak()), sharpness = Vec::all(1 / std::max(row.temperature, 1e-30));
    std::vector<double> masses(chunks_);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      masses[chunk] = sum_of(chunk, [&](float* logits) {
        const Vec weights = exp((Vec::load(logits) - top) * sharpness);
        weights.store(logits);
        return weights;
      });
    }
    const double total = std::accumulate(masses.begin(), masses.end(), 0.0);
    Bar bar{float(row.min_p), count_};
    double mass = bar.weight > 0 ? weigh_above(bar, masses) : total;
    for (double chance = row.chance;; chance = next_chance(chance)) {
      const int token = pick(bar, masses, chance * mass);
      probability = values_[token] / total;
      if (row.top_p >= 1) return token;
      // The nucleus is the tokens that have less than top_p ahead of them.
      bar = {values_[token], token};
      mass = weigh_above(bar, masses);
      if (mass == 0 || mass < row.top_p * total) return token;
    }
  }

 private:
  // Lets through what is heavier, or as heavy with a lower id.
  struct Bar {
    float weight;
    int token;

    bool passes(float other, int id) const { return other > weight || (other == weight && id < token); }
  };

  float* at(int chunk) const { return values_ + chunk * kChunk; }

  void find_peak(int chunk) {
    Vec peaks = Vec::all(-kInfinity);
    for (int i = 0; i < kChunk; i += Vec::kSize) peaks = max(Vec::load(at(chunk) + i), peaks);
    peaks_[chunk] = largest(peaks);
  }

  template <class Term>
  float sum_of(int chunk, const Term& term) const {
    Vec total = Vec::all(0);
    for (int i = 0; i < kChunk; i += Vec::kSize) total = total + term(at(chunk) + i);
    return sum(total);
  }

  // A bar only rises, so a chunk that had nothing above the last has nothing above this.
  double weigh_above(Bar bar, std::vector<double>& masses) const {
    const float heavier = std::nextafter(bar.weight, kInfinity);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (masses[chunk] == 0) continue;
      if (chunk == bar.token / kChunk) {
        masses[chunk] = 0;
        for (int id = chunk * kChunk; id < (chunk + 1) * kChunk; ++id) {
          if (bar.passes(values_[id], id)) masses[chunk] += values_[id];
        }
        continue;
      }
      const Vec least = Vec::all(chunk < bar.token / kChunk ? bar.weight : heavier);
      masses[chunk] = sum_of(chunk, [&](float* weights) { return zero_if_less(Vec::load(weights), least); });
    }
    return std::accumulate(masses.begin(), masses.end(), 0.0);
  }

  // The token at `point` along the weights that pass, in the order of their ids; the last, if rounding
  // overshoots.
  int pick(Bar bar, const std::vector<double>& masses, double point) const {
    int chunk = 0, token = 0;
    double before = 0, passed = 0;
    for (int next = 0; next < chunks_ && passed <= point; passed += masses[next++]) {
      if (masses[next] > 0) chunk = next, before = passed;
    }
    for (int id = chunk * kChunk; id < (chunk + 1) * kChunk && before <= point; ++id) {
      if (values_[id] > 0 && bar.passes(values_[id], id)) token = id, before += values_[id];
    }
    return token;
  }

  // SplitMix64's mixing.
  static double next_chance(double chance) {
    uint64_t bits = bit_cast<uint64_t>(chance) + 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
  }

  int count_, chunks_;
  float *values_, *peaks_;
  bool has_nan_;
};

void penalise(const SampledRow& row, Logits& logits) {
  thread_local std::vector<int32_t>
      uses;  // all zero between calls. 1 if seen at all, and 2 for each in the reply
  uses.resize(std::max<size_t>(uses.size(), row.count));
  const int first = row.repetition == 1 ? row.prompt_length : 0;  // the prompt counts for that alone
  for (int i = first; i < row.history_length; ++i) {
    uses[row.history[i]] = (uses[row.history[i]] | 1) + 2 * (i >= row.prompt_length);
  }
  for (int i = first; i < row.history_length; ++i) {
    const int seen = std::exchange(uses[row.history[i]], 0), replied = seen / 2;
    if (!seen) continue;
    logits.change(row.history[i], [&](float logit) {
      logit = logit > 0 ? logit / row.repetition : logit * row.repetition;
      return replied ? logit - (row.presence + row.frequency * replied) : logit;
    });
  }
}

// From the best few, in their order.
void draw_among(const std::vector<Ranked>& best, SampledRow& row) {
  std::vector<float> weights((best.size() + Vec::kSize - 1) / Vec::kSize * Vec::kSize, -kInfinity);
  for (size_t i = 0; i < best.size(); ++i) weights[i] = best[i].score() - best[0].score();
  // A greedy draw reports the model's own probability. Below 1e-30, all but the best weigh nothing anyway.
  const float sharpness = row.temperature == 0 ? 1 : 1 / std::max(row.temperature, 1e-30);
  for (size_t i = 0; i < weights.size(); i += Vec::kSize)
    exp(Vec::load(&weights[i]) * sharpness).store(&weights[i]);

  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  size_t kept = 1, drawn = 0;
  double mass = weights[0];
  while (row.temperature > 0 && kept < best.size() && mass < row.top_p * total &&
         weights[kept] >= float(row.min_p)) {
    mass += weights[kept++];
  }
  for (double passed = weights[0]; drawn + 1 < kept && passed <= row.chance * mass;)
    passed += weights[++drawn];
  row.token = best[drawn].index();
  row.probability = weights[drawn] / total;
}

void sample_shortlist(SampledRow& row) {
  if (!std::isfinite(row.logits[0])) return;  // NaN ranks first
  std::vector<Ranked> best;
  for (int i = 0; i < row.count && (i < row.top_k || !row.top_k || row.temperature == 0); ++i) {
    best.emplace_back(row.logits[i], row.tokens[i]);
  }
  draw_among(best, row);
}

void sample_row(SampledRow& row) {
  row.token = -1;
  if (row.tokens) return sample_shortlist(row);
  Logits logits(row.logits, row.count);
  if (!logits.is_finite()) return;
  if (row.alternatives >= 0) row.log_total = logits.log_total();
  if (row.alternatives > 0) {
    int32_t* next = row.best;
    for (Ranked each : logits.best(row.alternatives)) *next++ = each.index();
  }
  if (row.chance < 0) return void(row.token = 0);

  for (int i = 0; i < row.biases; ++i) {
    logits.change(row.bias_tokens[i], [&](float logit) { return logit + row.bias_amounts[i]; });
  }
  if (row.history) penalise(row, logits);
  if (row.allowed) logits.allow_only(row.allowed);
  if (!logits.is_finite()) return;
  if (row.temperature > 0 && !row.top_k) return void(row.token = logits.draw(row, row.probability));
  draw_among(logits.best(row.temperature > 0 ? row.top_k : 1), row);
}

}  // namespace

void sample(SampledRow* rows, int count) {
  parallel_for(count, [&](int row) { sample_row(rows[row]); });
}

}  // namespace gemma

GEMMA_EXPORT void gemma_sample(gemma::SampledRow* rows, int count) {
  const auto kept = gemma::keep_threads();
  gemma::sample(rows, count);
}

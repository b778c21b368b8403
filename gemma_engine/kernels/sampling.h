// From rows of logits to tokens and logprobs. Called through ctypes: sampling/native.py has these fields too.
#pragma once

#include <cstdint>

namespace gemma {

struct SampledRow {
  const float* logits;
  const int32_t* tokens;  // the ids of a shortlist, which is sorted best first; or null for all tokens
  int32_t count;

  // The logits as they are:
  int32_t alternatives;  // how many of the best to find, with `log_total`; or -1 for neither
  int32_t* best;
  double log_total;

  // Changes before the draw, in this order:
  int32_t biases;
  const int32_t* bias_tokens;
  const float* bias_amounts;
  const int32_t* history;  // the prompt and then the reply; null without penalties
  int32_t prompt_length, history_length;
  float repetition, presence, frequency;
  const uint16_t* allowed;  // a bit for each token, or null

  // The draw:
  double chance;  // in [0, 1); negative for no draw
  double temperature, top_p, min_p;
  int32_t top_k;
  int32_t token;      // drawn; or -1 if the logits are not finite
  float probability;  // of that token, among those that top_k left
};

void sample(SampledRow* rows, int count);

}  // namespace gemma

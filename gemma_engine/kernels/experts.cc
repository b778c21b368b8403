// A mixture of experts, as grouped products: the rows are sorted by expert, so that a step reads the weights
// of each chosen expert once and those of no other. A row's sum goes by its own ranking of its experts.
#include <utility>

#include "linear.h"
#include "ranked.h"

namespace gemma {
namespace {

// A copy of each row for each expert that it chose, sorted by expert.
struct SortedRows {
  Runs runs;
  std::vector<int> places;  // for each entry of `chosen`, its row among these

  SortedRows(RowsOf<const int32_t> chosen, int experts) : places(chosen.count * chosen.width) {
    std::vector<int> next(experts);
    for (size_t pick = 0; pick < places.size(); ++pick) ++next[chosen.data[pick]];
    for (int expert = 0; expert < experts; ++expert)
      runs.add(std::exchange(next[expert], runs.rows()), expert);
    for (size_t pick = 0; pick < places.size(); ++pick) places[pick] = next[chosen.data[pick]]++;
  }
};

}  // namespace

void route(ConstRows scores, float scale, const float* expert_scales, int experts, RowsOf<int32_t> chosen,
           Rows shares) {
  parallel_for(scores.count, [&](int row) {
    thread_local Scratch memory;
    Ranked* ranked = memory.get<Ranked>(experts);
    for (int expert = 0; expert < experts; ++expert)
      ranked[expert] = Ranked(scores[row][expert] * scale, expert);
    std::partial_sort(ranked, ranked + chosen.width, ranked + experts, std::greater<>());
    float total = 0;
    for (int rank = 0; rank < chosen.width; ++rank) {
      chosen[row][rank] = ranked[rank].index();
      total += shares[row][rank] = exp(Vec::all(ranked[rank].score() - ranked[0].score())).parts[0][0];
    }
    for (int rank = 0; rank < chosen.width; ++rank)
      shares[row][rank] *= expert_scales[chosen[row][rank]] / total;
  });
}

void mix_experts(const Formula& x, RowsOf<const int32_t> chosen, ConstRows shares, const GatedMlp& weights,
                 int experts, Rows out) {
  thread_local Projection::Memory gate_up_memory, down_memory;
  thread_local Scratch output_memory;
  const SortedRows sorted(chosen, experts);
  const RowsOf<const int> places{sorted.places.data(), chosen.count, chosen.width};
  const Projection gate_up(weights.gate_up, sorted.runs, gate_up_memory, experts);
  const Projection down(weights.down, sorted.runs, down_memory, experts);
  const Rows outputs = output_memory.rows(sorted.runs.rows(), out.width);

  parallel_for(x.count, [&](int row) {
    gate_up.set(places[row][0], {0, x.width()}, x.row(row));
    for (int rank = 1; rank < chosen.width; ++rank) gate_up.copy_row(places[row][0], places[row][rank]);
  });
  gate_up.multiply_gated(weights.activation, down);
  down.multiply(outputs);

  constexpr int kPiece = 512;  // so that threads share even one row
  const int pieces = divide_up(out.width, kPiece);
  parallel_for(out.count * pieces, [&](int index) {
    const int row = index / pieces, first = index % pieces * kPiece;
    for (int i = first; i < std::min(out.width, first + kPiece); i += Vec::kSize) {
      Vec total = Vec::all(0);
      for (int rank = 0; rank < chosen.width; ++rank)
        total = fma(Vec::load(outputs[places[row][rank]] + i), Vec::all(shares[row][rank]), total);
      total.store(out[row] + i);
    }
  });
}

}  // namespace gemma

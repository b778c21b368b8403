// A mixture of experts, as grouped products: the rows are sorted by expert, so that a step reads the weights
// of each chosen expert once and those of no other. A row's sum goes by its own ranking of its experts.
#include "linear.h"
#include "ranked.h"

namespace gemma {
namespace {

// A copy of each row for each expert that it chose, sorted by expert.
class Groups {
 public:
  Groups(RowsOf<const int32_t> chosen, int experts) : sources(chosen.count * chosen.width), places(sources) {
    std::vector<int> next(experts);
    for (size_t pick = 0; pick < sources.size(); ++pick) ++next[chosen.data[pick]];
    for (int expert = 0; expert < experts; ++expert) {
      const int rows = next[expert], first_run = runs.count();
      next[expert] = runs.starts.back();
      runs.add(rows);
      if (rows) groups_.push_back({expert, first_run, runs.count()});
    }
    for (size_t pick = 0; pick < sources.size(); ++pick) {
      places[pick] = next[chosen.data[pick]]++;
      sources[places[pick]] = pick / chosen.width;
    }
  }

  // Calls body(task, expert) for all the panels of every chosen expert, in one parallel job.
  template <class Body>
  void for_tasks(int panels, const Body& body) const {
    const int each = task_panels(panels * groups_.size()), tasks = (panels + each - 1) / each;
    parallel_for(tasks * groups_.size(), [&](int index) {
      const auto [expert, first_run, end_run] = groups_[index / tasks];
      const int panel = index % tasks * each;
      for (int run = first_run; run < end_run; ++run)
        body(Task{panel, std::min(each, panels - panel), runs.starts[run], runs.length(run)}, expert);
    });
  }

  std::vector<int> sources;  // for each sorted row, the row of the step
  std::vector<int> places;   // for each entry of `chosen`, the sorted row
  Runs runs;

 private:
  struct Group {
    int expert, first_run, end_run;
  };
  std::vector<Group> groups_;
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

void mix_experts(ConstRows x, RowsOf<const int32_t> chosen, ConstRows shares, const ExpertWeights& weights,
                 Activation activation, Rows out) {
  thread_local Scratch gated_memory, input_memory, output_memory;
  const int experts = weights.count, rows = chosen.count * chosen.width, width = weights.down.inputs();
  const Groups groups(chosen, experts);

  const Rows gated{gated_memory.get<float>(size_t(rows) * width), rows, width};
  const GatedProduct up(x, groups.sources.data(), groups.runs, weights.gate_up, activation);
  groups.for_tasks(weights.gate_up[0].panels / experts,
                   [&](Task task, int expert) { up.store(task, gated, expert, experts); });

  const Rows outputs{output_memory.get<float>(size_t(rows) * out.width), rows, out.width};
  const Product down(gated, nullptr, groups.runs, weights.down, input_memory);
  groups.for_tasks(weights.down.panels / experts, [&](Task task, int expert) {
    Sums sums;
    down.multiply(weights.down.share(expert, experts), task, sums);
    store_sums(sums, task, outputs);
  });

  parallel_for(out.count, [&](int row) {
    const int* places = &groups.places[row * chosen.width];
    for (int i = 0; i < out.width; i += Vec::kSize) {
      Vec total = Vec::all(0);
      for (int rank = 0; rank < chosen.width; ++rank)
        total = fma(Vec::load(outputs[places[rank]] + i), Vec::all(shares[row][rank]), total);
      total.store(out[row] + i);
    }
  });
}

}  // namespace gemma

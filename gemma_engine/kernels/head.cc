// The best few tokens of a row, without ever storing its logits. The k best tokens lie in the k panels
// with the highest peaks, so a first pass keeps one number a panel and a second recomputes the winners.
#include "product.h"
#include "ranked.h"

namespace gemma {

void best_tokens(ConstRows x, const Matrix& head, const Matrix& screen, RowsOf<const uint16_t> allowed,
                 int rescored, RowsOf<int32_t> tokens, Rows logits) {
  thread_local Scratch rough_memory, exact_memory, peak_memory, candidate_memory;
  rescored = std::min(rescored, head.panels);

  // Rows are a cache line longer than they need be, or a panel's peaks would all fall in one cache set.
  const RowsOf<Ranked> peaks = peak_memory.rows<Ranked>(x.count, head.panels + 8);
  const Runs runs(x.count);
  const Product rough(runs, screen, rough_memory), exact(runs, head, exact_memory);
  parallel_for(x.count, [&](int row) {
    for (const Product* product : {&rough, &exact}) product->set(row, {0, x.width}, x[row]);
  });
  for_tasks({screen.panels}, runs, [&](Task task) {
    Sums sums;
    int wanted = 0;
    for (int i = 0; i < task.rows * task.panels && !wanted; ++i) {
      wanted = allowed[task.first_row + i / task.panels][task.first_panel + i % task.panels];
    }
    if (wanted) rough.multiply(screen, task, sums);
    for (int row = 0; row < task.rows; ++row) {
      for (int own = 0, panel = task.first_panel; own < task.panels; ++own, ++panel) {
        mask(sums.at(own, row), allowed[task.first_row + row][panel]);
        peaks[task.first_row + row][panel] = Ranked(largest(Vec::load(sums.at(own, row))), panel);
      }
    }
  });
  parallel_for(x.count, [&](int row) { keep_best(peaks[row], head.panels, rescored); });

  const int width = rescored * kPanel;
  const RowsOf<Ranked> candidates = candidate_memory.rows<Ranked>(x.count, width);
  parallel_for(x.count * rescored, [&](int task) {
    const int row = task / rescored, slot = task % rescored, panel = peaks[row][slot].index();
    Sums sums;
    if (allowed[row][panel]) exact.multiply(head, {panel, 1, row, 1}, sums);
    mask(sums.at(0, 0), allowed[row][panel]);
    for (int lane = 0; lane < kPanel; ++lane) {
      candidates[row][slot * kPanel + lane] = Ranked(sums.at(0, 0)[lane], panel * kPanel + lane);
    }
  });
  parallel_for(x.count, [&](int row) {
    keep_best(candidates[row], width, logits.width);
    std::sort(candidates[row], candidates[row] + logits.width, std::greater<>());
    for (int rank = 0; rank < logits.width; ++rank) {
      tokens[row][rank] = candidates[row][rank].index();
      logits[row][rank] = candidates[row][rank].score();
    }
  });
}

}  // namespace gemma

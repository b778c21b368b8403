// Rows of activations times panels of a matrix: the inner loops of every linear layer and of the head.
//
// An instruction set supplies only a tile (isa/common.h). The blocking for the caches, the sharing among
// threads and the order of the sums are here, and the same for all.
#pragma once

#include <algorithm>
#include <vector>

#include "isa/common.h"
#include "pool.h"
#include "scratch.h"

namespace gemma {

constexpr int kTaskPanels =
    8;  // take turns at the same activations, while those are in the second-level cache

// Some panels of a matrix, and a run of the rows that it multiplies.
struct Task {
  int first_panel, panels, first_row, rows;
};

// What a task gives.
struct alignas(64) Sums {
  float values[kTaskPanels / 2 * kPairStride];

  // Both count from the task's first.
  float* at(int panel, int row) { return values + sum_offset(panel, row); }
};

// Rows cut into runs, which a task multiplies together.
struct Runs {
  std::vector<int> starts{0};  // and last, the count of rows

  Runs() = default;
  explicit Runs(int rows) { add(rows); }

  int count() const { return starts.size() - 1; }
  int length(int run) const { return starts[run + 1] - starts[run]; }
  int run_of(int row) const {
    return std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
  }

  // In runs of nearly equal length, so that none is too short to repay unpacking the weights.
  void add(int rows) {
    const int runs = (rows + kRunRows - 1) / kRunRows, end = starts.back() + rows;
    const int length = runs > 1 ? ((rows + runs - 1) / runs + 3) / 4 * 4 : rows;
    while (starts.back() < end) starts.push_back(std::min(end, starts.back() + length));
  }
};

class Product {
 public:
  // Brings `x` into the form that matrices like this one are multiplied with, once for all panels.
  Product(ConstRows x, const Matrix& like, Scratch& scratch)
      : Product(x, nullptr, Runs(x.count), like, scratch) {}
  // The same for other runs, whose row i is x[sources[i]] unless `sources` is null.
  Product(ConstRows x, const int* sources, Runs runs, const Matrix& like, Scratch& scratch);

  Precision precision() const { return precision_; }

  // The task's rows must lie in one run.
  void multiply(const Matrix& weights, Task task, Sums& sums) const;

 private:
  template <class Format>
  void multiply_as(const Matrix& weights, Task task, Sums& sums) const;

  Precision precision_;
  int blocks_;  // of inputs, in a row
  Runs runs_;
  const void* inputs_;  // [run][block][row], so that a block of weights meets one stretch of memory
};

// Several tasks for each thread, so that all end together.
inline int task_panels(int all_panels) {
  return std::clamp(all_panels / (8 * threads()) / 2 * 2, 2, kTaskPanels);
}

// Calls body(task) in parallel, for tasks that cover all these panels in every run. Each starts at an even
// panel.
template <class Body>
void for_tasks(int panels, int rows, const Body& body) {
  const Runs runs(rows);
  const int each = task_panels(panels * runs.count());
  parallel_for((panels + each - 1) / each * runs.count(), [&](int index) {
    const int panel = index / runs.count() * each, run = index % runs.count();
    body(Task{panel, std::min(each, panels - panel), runs.starts[run], runs.length(run)});
  });
}

}  // namespace gemma

// Rows of activations times one panel of a matrix: the inner loop of every linear layer and of the head.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "scratch.h"

namespace gemma {

constexpr int kProductRows = 256;  // their sums, 16 KiB a panel, stay in the first-level cache

class Product {
 public:
  // Brings `x` into the form that this matrix is multiplied with, once for all its panels.
  Product(ConstRows x, const Matrix& weights, Scratch& scratch);

  // sums[row - first][kPanel] for `count` rows, at most kProductRows.
  void multiply(int panel, int first, int count, float* sums) const;

 private:
  ConstRows x_;
  Matrix weights_;
  const void* quantised_ = nullptr;  // [block][row], so that a block of weights meets one run of memory
};

// Calls body(panel, first row, row count) in parallel, for every panel and every run of rows.
template <class Body>
void for_panels_and_rows(int panels, int rows, const Body& body) {
  const int runs = (rows + kProductRows - 1) / kProductRows;
  parallel_for(panels * runs, [&](int task) {
    const int run = task / panels, first = rows * run / runs;
    body(task % panels, first, rows * (run + 1) / runs - first);
  });
}

}  // namespace gemma

// Rows of activations times panels of a matrix: the inner loops of every linear layer and of the head.
//
// An instruction set supplies only a tile (isa/common.h). The blocking for the caches and the order of the
// sums are here, and the same for all.
#pragma once

#include "scratch.h"
#include "tasks.h"

namespace gemma {

// What a task gives.
struct alignas(64) Sums {
  float values[kTaskPanels / 2 * kPairStride];

  // Both count from the task's first.
  float* at(int panel, int row) { return values + sum_offset(panel, row); }
};

// Holds activations in the form that matrices like this one are multiplied with, once for all panels.
class Product {
 public:
  Product(const Runs& runs, const Matrix& like, Scratch& scratch);

  Precision precision() const { return like_.precision; }

  // Any thread may call these. Columns come in multiples of kInt8Columns, but for a row's last.
  void set(int row, Range columns, const float* values) const;
  void copy_row(int from, int to) const;

  void multiply(const Matrix& weights, Task task, Sums& sums) const;

 private:
  // Of a row's first block, and from each to the next.
  template <class Input>
  struct Place {
    Input* first;
    int stride;
  };

  template <class Input>
  Place<Input> place_of(int row) const;
  template <class Format>
  void multiply_as(const Matrix& weights, Task task, Sums& sums) const;

  const Runs& runs_;
  Matrix like_;
  int blocks_;    // of inputs, in a row
  void* inputs_;  // [run][block][row], so that a block of weights meets one stretch of memory
};

}  // namespace gemma

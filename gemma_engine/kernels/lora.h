// What LoRA adapters add to a product. Each row has its own adapter, or none.
#pragma once

#include <vector>

#include "product.h"

namespace gemma {

class LoraProduct {
 public:
  // Takes each row down through its terms, once for all tasks.
  LoraProduct(ConstRows x, const Loras& loras);

  // For a task's rows, adds the output panels from `first_output` on to every `step`th panel of its sums,
  // from `first_panel` on.
  void add(Task task, int first_output, Sums& sums, int first_panel = 0, int step = 1) const;

 private:
  // A term that some rows have.
  struct Use {
    int term;
    const int *first_row, *end_row;  // in `rows_`
    int first_hidden;
  };
  struct alignas(64) Hidden {
    float values[kLoraRank] = {};
  };

  const Loras& loras_;
  std::vector<int> rows_;  // by adapter, and then in order
  std::vector<Use> uses_;
  std::vector<Hidden> hidden_;
};

}  // namespace gemma

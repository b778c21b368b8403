// A layer's matrix at work. Whatever makes its input also rounds it, so that rounding is never a job of its
// own.
#pragma once

#include "lora.h"
#include "product.h"

namespace gemma {

class Projection {
 public:
  struct Memory {
    std::vector<Scratch> products;
    Scratch floats;
  };

  Projection(const Linear& weights, const Runs& runs, Memory& memory, int experts = 1);

  int inputs() const { return weights_.inputs(); }

  // As for a Product.
  void set(int row, Range columns, const float* values) const;
  void copy_row(int from, int to) const;
  // One job, which sets every row.
  void read(const Formula& x) const;

  // One job. Each task ends by calling then(task, columns), with the columns of `out` that it has written.
  template <class Then>
  void multiply(Rows out, const Then& then) const {
    const LoraProduct lora(floats_, weights_.loras);
    for_tasks(part_panels_, runs_, [&](Task task) { then(task, store(task, lora, out)); });
  }
  void multiply(Rows out) const {
    multiply(out, [](Task, Range) {});
  }

  // One job, which sets every row of `down` to activation(gate) * up.
  void multiply_gated(Activation activation, const Projection& down) const;

 private:
  void multiply(int part, Task task, Sums& sums) const;
  Range store(Task task, const LoraProduct& lora, Rows out) const;
  Range store_gated(Task task, const LoraProduct& lora, Activation activation, Rows out) const;
  const Product* product_for(const Matrix& part) const;

  const Linear& weights_;
  const Runs& runs_;
  int experts_;
  std::vector<int> part_panels_;   // of one expert
  std::vector<Product> products_;  // one for each precision among the parts
  Rows floats_{};                  // the input as it was given, if adapters need it
};

}  // namespace gemma

// One task of a linear layer, or of a gated one. A dense layer and an expert differ only in their tasks.
#pragma once

#include <optional>

#include "lora.h"
#include "product.h"

namespace gemma {

void store_sums(Sums& sums, Task task, Rows out);

// activation(gate) * up. The parts are those two, or one matrix whose panels alternate between them.
class GatedProduct {
 public:
  GatedProduct(ConstRows x, const int* sources, const Runs& runs, const std::vector<Matrix>& parts,
               Activation activation, const LoraProduct* lora = nullptr);

  // The task counts the panels of one part, within the matrix of that expert among so many.
  void store(Task task, Rows out, int expert = 0, int experts = 1) const;

 private:
  const std::vector<Matrix>& parts_;
  Activation activation_;
  const LoraProduct* lora_;
  Product first_;
  std::optional<Product> second_;
};

}  // namespace gemma

#include "arguments.h"

#include <algorithm>

namespace gemma {

Matrix matrix(Packed stack, int layer, bool bf16_dots) {
  const auto precision = std::find(std::begin(kPrecisions), std::end(kPrecisions), size(stack, 3));
  require(precision != std::end(kPrecisions), "the weights are not packed at a known precision");
  Matrix result{stack.typed_data(), size(stack, 1), size(stack, 2), *precision, bf16_dots};
  result.data = result.panel(index(layer, size(stack, 0), "layer") * result.panels);
  return result;
}

const float* vector_of(FloatTable stack, Int layer, int width) {
  if (stack.element_count() == 0) return nullptr;
  require(size(stack, 1) == width, "a layer's vector has the wrong width");
  return stack.typed_data() + index(value(layer), size(stack, 0), "layer") * width;
}

Formula Arguments::formula(Int count) {
  Formula formula{value(count), std::vector<Formula::Step>(integer())};
  std::vector<int> widths;  // of the rows on its stack
  for (Formula::Step& each : formula.steps) each = step(count, widths);
  require(widths.size() == 1, "a formula does not give one row");
  return formula;
}

Formula::Step Arguments::step(Int count, std::vector<int>& widths) {
  const auto kind = Formula::Kind(index(integer(), Formula::kKinds, "step"));
  Formula::Step step{kind, 0, nullptr, nullptr, number()};
  if (kind == Formula::kLoad) {
    const FloatTable table = next<FloatTable>();
    step.first = rows(table, count, size(table, 1)).data;
    widths.push_back(step.width = size(table, 1));
    require(widths.size() <= Formula::kDeepest, "a formula is too deep");
    return step;
  }

  require(widths.size() > Formula::takes_two(kind), "a step of a formula lacks a row");
  if (Formula::takes_two(kind)) {
    const int later = widths.back();
    widths.pop_back();
    require(kind == Formula::kJoin || later == widths.back(), "rows have the wrong width");
    if (kind == Formula::kJoin) widths.back() += later;
  }
  step.width = widths.back();

  const auto vector = [&](int width) {
    const FloatTable stack = next<FloatTable>();
    require(stack.element_count() || kind == Formula::kRmsNorm, "a step of a formula lacks its weights");
    return vector_of(stack, next<Int>(), width);
  };
  if (kind == Formula::kRmsNorm || kind == Formula::kAddBias || kind == Formula::kMultiply) {
    step.first = vector(step.width);
  } else if (kind == Formula::kLayerNorm || kind == Formula::kClip) {
    step.first = vector(kind == Formula::kClip ? 1 : step.width);
    step.second = vector(kind == Formula::kClip ? 1 : step.width);
  } else if (kind == Formula::kMultiplyAll) {
    step.first = vector(1);
  }
  return step;
}

Linear Arguments::linear(Int layer, Int count) {
  Linear linear{parts(layer)};
  if (integer()) linear.loras = loras(layer, count, linear.inputs());
  return linear;
}

GatedMlp Arguments::gated_mlp(Int layer, Int count, int experts) {
  const GatedMlp mlp{linear(layer, count), linear(layer, count),
                     Activation(index(integer(), 3, "activation"))};
  const std::vector<Matrix>& parts = mlp.gate_up.parts;
  require(parts.size() == 1 || (parts.size() == 2 && parts[0].panels == parts[1].panels),
          "the weights are not a gate and an up of equal size");
  require(mlp.gate_up.outputs() == int64_t{2} * experts * mlp.down.inputs() && mlp.down.parts.size() == 1 &&
              mlp.down.outputs() == int64_t{experts} * mlp.gate_up.inputs(),
          "the matrices of the MLP do not fit each other");
  return mlp;
}

// Either one stack holds whole matrices, or a table says which stack holds each part, and where.
std::vector<Matrix> Arguments::parts(Int layer) {
  const bool bf16_dots = integer();
  const int mixed = integer();
  if (!mixed) return {matrix(next<Packed>(), value(layer), bf16_dots)};

  const IntTables places = next<IntTables>();
  std::vector<Packed> stacks;
  while (int(stacks.size()) < mixed) stacks.push_back(next<Packed>());
  require(size(places, 1) > 0 && size(places, 2) == 2, "the places have the wrong shape");
  const int32_t* place =
      places.typed_data() + index(value(layer), size(places, 0), "layer") * size(places, 1) * 2;
  std::vector<Matrix> parts;
  for (int part = 0; part < size(places, 1); ++part, place += 2) {
    parts.push_back(matrix(stacks[index(place[0], mixed, "stack")], place[1], bf16_dots));
    require(parts.back().inputs() == parts[0].inputs(), "the parts differ in their inputs");
  }
  return parts;
}

Loras Arguments::loras(Int layer, Int count, int inputs) {
  const Panels down = next<Panels>(), up = next<Panels>();
  const IntTable terms = next<IntTable>();
  const Floats scales = next<Floats>();
  const Ints starts = next<Ints>(), adapters = next<Ints>();
  require(down.element_count() == size_t(size(terms, 0)) * kLoraRank * inputs &&
              up.element_count() == size_t(size(up, 0)) * kLoraRank * kPanel &&
              size(terms, 1) * sizeof(int32_t) == sizeof(LoraTerm) && size(scales, 0) == size(terms, 0),
          "the LoRAs have the wrong shape");
  const int32_t* span = starts.typed_data() + index(value(layer), size(starts, 0) - 1, "layer");
  const int64_t end = index(span[1], size(terms, 0) + 1, "term"), begin = index(span[0], end + 1, "term");
  const Loras loras{per_row(adapters, count),
                    reinterpret_cast<const LoraTerm*>(terms.typed_data()) + begin,
                    int(end - begin),
                    scales.typed_data() + begin,
                    down.typed_data() + begin * kLoraRank * inputs,
                    up.typed_data()};
  for (const LoraTerm* term = loras.terms; term < loras.terms + loras.count; ++term)
    index(term->first_up, int64_t{size(up, 0)} - term->outputs + 1, "panel");
  return loras;
}

}  // namespace gemma

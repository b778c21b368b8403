// Cheap arithmetic, but XLA would do it on one thread, over the padding too, and sum by the batch's size.
#include "activations.h"
#include "pool.h"
#include "scratch.h"

namespace gemma {
namespace {

void layer_norm(const Formula::Step& step, const float* x, float* out) {
  const int width = step.width;
  Vec total = Vec::all(0);
  for (int i = 0; i < width; i += Vec::kSize) total = total + Vec::load(x + i);
  const Vec mean = Vec::all(sum(total) / width);
  fill(out, width, [=](int i) { return Vec::load(x + i) - mean; });
  rms_norm(out, width, step.first, step.number, out);
  fill(out, width, [=](int i) { return Vec::load(out + i) + Vec::load(step.second + i); });
}

// Of the row `x`, and for some steps of the `later` one too. `out` may be `x`.
void compute(Formula::Step step, const float* x, const float* later, float* out) {
  const auto each = [=](const auto& make) {
    fill(out, step.width, [=](int i) { return make(Vec::load(x + i), i); });
  };
  switch (step.kind) {
    case Formula::kAdd:
      return each([=](Vec own, int i) { return own + Vec::load(later + i); });
    case Formula::kGate:
      return each(
          [=](Vec own, int i) { return activate(own, Activation(step.number)) * Vec::load(later + i); });
    case Formula::kRmsNorm:
      return rms_norm(x, step.width, step.first, step.number, out);
    case Formula::kLayerNorm:
      return layer_norm(step, x, out);
    case Formula::kAddBias:
      return each([=](Vec own, int i) { return own + Vec::load(step.first + i); });
    case Formula::kActivate:
      return each([=](Vec own, int) { return activate(own, Activation(step.number)); });
    case Formula::kScale:
      return each([=](Vec own, int) { return own * step.number; });
    case Formula::kMultiply:
      return each([=](Vec own, int i) { return own * Vec::load(step.first + i); });
    case Formula::kMultiplyAll:
      return each([factor = *step.first](Vec own, int) { return own * factor; });
    case Formula::kClip:
      return each([=](Vec own, int) { return min(Vec::all(*step.second), max(Vec::all(*step.first), own)); });
    default:
      return;
  }
}

// A row on the stack. Each has room of its own, end to end, but stays in its table until a step changes it.
struct Entry {
  const float* values;
  float* room;
  int width;

  void move_to_room() const {
    if (values != room) std::copy_n(values, width, room);
  }
};

}  // namespace

const float* Formula::row(int index) const {
  int loaded = 0;
  for (const Step& step : steps) loaded += step.kind == kLoad ? step.width : 0;
  thread_local Scratch memory;
  Entry stack[1 + kDeepest] = {{nullptr, memory.get<float>(loaded), 0}}, *top = stack;

  for (const Step& step : steps) {
    if (step.kind == kLoad) {
      top[1] = {step.first + int64_t{index} * step.width, top->room + top->width, step.width};
      ++top;
      continue;
    }
    const Entry later = *top;
    if (takes_two(step.kind)) --top;
    if (step.kind == kJoin) {
      top->move_to_room();
      later.move_to_room();
    } else {
      compute(step, top->values, later.values, top->room);
    }
    *top = {top->room, top->room, step.width};
  }
  return top->values;
}

void evaluate(const Formula& x, Rows out) {
  parallel_for(out.count, [&](int row) { std::memmove(out[row], x.row(row), out.width * sizeof(float)); });
}

}  // namespace gemma

// Attention between its two products. The tasks of the first also turn and store the heads that they
// complete, and those that round the second's input also merge it.
#include "activations.h"
#include "attention.h"
#include "linear.h"

namespace gemma {
namespace {

// Up to the point where every query is set, and every key and value stored.
void project(const Formula& x, const SelfAttention& weights, const Attention& attention, int query_rows) {
  thread_local Projection::Memory input_memory;
  thread_local Scratch output_memory;
  Heads heads = weights.heads;
  if (weights.qkv.outputs() == heads.queries * heads.size) heads.kv = 0;  // it reads another layer's
  const Runs runs(x.count);
  const Projection projection(weights.qkv, runs, input_memory);
  const Rows qkv = output_memory.rows(x.count, weights.qkv.outputs());

  const auto turned = [&](int row, int head) {
    float* own = qkv[row] + head * heads.size;
    if (const float* bias = weights.qkv_bias)
      fill(own, heads.size,
           [=](int i) { return Vec::load(own + i) + Vec::load(bias + head * heads.size + i); });
    weights.turning.apply(heads, head, row, own);
    return own;
  };

  // A key and its value are stored together, so the two heads are one group.
  const int groups = heads.queries + heads.kv;
  Completion completion(runs, groups);
  projection.read(x);
  projection.multiply(qkv, [&](Task task, Range columns) {
    for_groups(columns, heads.size, [&](int head, int count) {
      const int group = head < groups ? head : head - heads.kv;
      const bool is_query = group < heads.queries;
      if (!completion.adds_last(task, group, count, (is_query ? 1 : 2) * heads.size)) return;
      const Range rows = runs[task.run].rows;
      for (int row = rows.begin; row < rows.end; ++row) {
        if (!is_query)
          attention.store(row, group - heads.queries, turned(row, group), turned(row, group + heads.kv));
        if (is_query && row < query_rows) attention.set_query(row, group, turned(row, group));
      }
    });
  });
}

}  // namespace

void self_attention(const Formula& x, const SelfAttention& weights, const PagedCache& cache, Rows out) {
  Attention attention(weights.heads, cache, weights.scale, out.count);
  project(x, weights, attention, out.count);
  attention.attend();

  thread_local Projection::Memory memory;
  const Runs runs(out.count);
  const Projection output(weights.output, runs, memory);
  const int width = output.inputs();
  parallel_for(divide_up(width, kInt8Columns) * out.count, [&](int index) {
    const int row = index % out.count, first = index / out.count * kInt8Columns;
    const Range columns{first, std::min(width, first + kInt8Columns)};
    float* found = attention.finish(row, columns);
    if (weights.gates) {
      const float* gates = weights.gates + int64_t{row} * width + first;
      fill(found, columns.size(), [=](int i) {
        return activate(Vec::load(gates + i), Activation::kSigmoid) * Vec::load(found + i);
      });
    }
    output.set(row, columns, found);
  });
  output.multiply(out);
}

}  // namespace gemma

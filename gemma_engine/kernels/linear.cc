// The layers that read a packed matrix.
#include "linear.h"

#include <numeric>

#include "activations.h"
#include "formats.h"

namespace gemma {
namespace {

void unpack_bf16_row(const uint8_t* stored, int row, float* out) {
  for (int k = 0; k < kBlock; ++k) {
    out[k] = bit_cast<float>(uint32_t{read<uint16_t>(stored + k / 2 * 64 + row * 4 + k % 2 * 2)} << 16);
  }
}

template <class Format>
void unpack_row(Format, const uint8_t* stored, int row, float* out) {
  const int own = row % isa::kLanes, lane = row - own;
  for (int index = 0; index < Format::kBlocks; ++index) {
    const Format block = block_at<Format>(stored, index);
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t four = block.values(lane, step)[own];
      const float scale = block.scale(lane, 4 * step / Format::kGroup)[own];
      for (int k = 0; k < 4; ++k, ++out) {
        *out = (int(four >> 8 * k & 255) - Format::kOffset) * scale;
        if constexpr (Format::kHasMinimums) *out += block.minimum(lane)[own];
      }
    }
  }
}

}  // namespace

void embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) {
  parallel_for(out.count, [&](int row) {
    const uint8_t* panel = table.panel(tokens[row] / kPanel);
    for (int block = 0; block < table.blocks; ++block) {
      const uint8_t* stored = panel + block * table.precision;
      float* to = out[row] + block * stored_columns(table.precision);
      if (table.precision == kBf16) unpack_bf16_row(stored, tokens[row] % kPanel, to);
      with_format(table.precision,
                  [&](auto format) { unpack_row(format, stored, tokens[row] % kPanel, to); });
    }
    for (int i = 0; i < out.width; ++i) out[row][i] *= scale;
  });
}

Projection::Projection(const Linear& weights, const Runs& runs, Memory& memory, int experts)
    : weights_(weights), runs_(runs), experts_(experts) {
  memory.products.resize(std::max(memory.products.size(), weights.parts.size()));
  for (const Matrix& part : weights.parts) {
    part_panels_.push_back(part.panels / experts);
    if (!product_for(part)) products_.emplace_back(runs, part, memory.products[products_.size()]);
  }
  if (weights.loras.count) floats_ = memory.floats.rows(runs.rows(), inputs());
}

const Product* Projection::product_for(const Matrix& part) const {
  for (const Product& product : products_) {
    if (product.precision() == part.precision) return &product;
  }
  return nullptr;
}

void Projection::set(int row, Range columns, const float* values) const {
  for (const Product& product : products_) product.set(row, columns, values);
  if (floats_.data) std::copy_n(values, columns.size(), floats_[row] + columns.begin);
}

void Projection::copy_row(int from, int to) const {
  for (const Product& product : products_) product.copy_row(from, to);
  if (floats_.data) std::copy_n(floats_[from], inputs(), floats_[to]);
}

void Projection::read(const Formula& x) const {
  parallel_for(x.count, [&](int row) { set(row, {0, inputs()}, x.row(row)); });
}

void Projection::multiply(int part, Task task, Sums& sums) const {
  const Matrix& all = weights_.parts[part];
  product_for(all)->multiply(all.share(runs_[task.run].expert, experts_), task, sums);
}

Range Projection::store(Task task, const LoraProduct& lora, Rows out) const {
  const int first = std::accumulate(part_panels_.begin(), part_panels_.begin() + task.part, task.first_panel);
  Sums sums;
  multiply(task.part, task, sums);
  lora.add(task, first, sums);
  for (int row = 0; row < task.rows; ++row) {
    float* to = out[task.first_row + row] + first * kPanel;
    for (int panel = 0; panel < task.panels; ++panel)
      Vec::load(sums.at(panel, row)).store(to + panel * kPanel);
  }
  return {first * kPanel, (first + task.panels) * kPanel};
}

Range Projection::store_gated(Task task, const LoraProduct& lora, Activation activation, Rows out) const {
  const bool alternates = part_panels_.size() == 1;
  const int step = alternates ? 2 : 1, first = task.first_panel / step;
  Sums gates, apart;
  Sums& ups = alternates ? gates : apart;
  multiply(0, task, gates);
  if (!alternates) multiply(1, task, ups);
  lora.add(task, first, gates, 0, step);
  lora.add(task, out.width / kPanel + first, ups, step - 1, step);
  for (int row = 0; row < task.rows; ++row) {
    float* to = out[task.first_row + row] + first * kPanel;
    for (int panel = 0; panel < task.panels; panel += step, to += kPanel)
      (activate(Vec::load(gates.at(panel, row)), activation) * Vec::load(ups.at(panel + step - 1, row)))
          .store(to);
  }
  return {first * kPanel, (first + task.panels / step) * kPanel};
}

void Projection::multiply_gated(Activation activation, const Projection& down) const {
  thread_local Scratch memory;
  const Rows gated = memory.rows(runs_.rows(), down.inputs());
  const LoraProduct lora(floats_, weights_.loras);
  Completion completion(runs_, divide_up(gated.width, kInt8Columns));
  for_tasks({part_panels_[0]}, runs_, [&](Task task) {
    for_groups(store_gated(task, lora, activation, gated), kInt8Columns, [&](int group, int count) {
      const Range columns{group * kInt8Columns, std::min(gated.width, (group + 1) * kInt8Columns)};
      if (!completion.adds_last(task, group, count, columns.size())) return;
      const Range rows = runs_[task.run].rows;
      for (int row = rows.begin; row < rows.end; ++row) down.set(row, columns, gated[row] + columns.begin);
    });
  });
}

void linear(const Formula& x, const Linear& weights, Rows out) {
  thread_local Projection::Memory memory;
  const Runs runs(x.count);
  const Projection projection(weights, runs, memory);
  projection.read(x);
  projection.multiply(out);
}

void gated_mlp(const Formula& x, const GatedMlp& weights, Rows out) {
  thread_local Projection::Memory gate_up_memory, down_memory;
  const Runs runs(x.count);
  const Projection gate_up(weights.gate_up, runs, gate_up_memory), down(weights.down, runs, down_memory);
  gate_up.read(x);
  gate_up.multiply_gated(weights.activation, down);
  down.multiply(out);
}

}  // namespace gemma

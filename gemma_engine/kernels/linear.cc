// The layers that read a packed matrix.
#include "linear.h"

#include "formats.h"
#include "vec.h"

namespace gemma {
namespace {

thread_local Scratch input_memory[2];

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

// SiLU and GELU are both x * sigmoid(z): tanh GELU has z = 2 sqrt(2 / pi) (x + 0.044715 x^3).
GEMMA_INLINE Vec activate(Vec x, Activation activation) {
  const Vec minus_z = activation == Activation::kGelu
                          ? x * fma(x * x, Vec::all(-0.0713548163f), Vec::all(-1.59576912f))
                          : x * -1.f;
  return (activation == Activation::kSigmoid ? Vec::all(1) : x) / (Vec::all(1) + exp(minus_z));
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

void store_sums(Sums& sums, Task task, Rows out) {
  for (int row = 0; row < task.rows; ++row) {
    float* to = out[task.first_row + row] + task.first_panel * kPanel;
    for (int panel = 0; panel < task.panels; ++panel)
      Vec::load(sums.at(panel, row)).store(to + panel * kPanel);
  }
}

void linear(ConstRows x, const std::vector<Matrix>& parts, Rows out, const Loras& loras) {
  const LoraProduct lora(x, loras);
  std::optional<Product> product;
  int first_output = 0;
  for (const Matrix& weights : parts) {
    if (!product || product->precision() != weights.precision) product.emplace(x, weights, input_memory[0]);
    for_tasks(weights.panels, x.count, [&](Task task) {
      Sums sums;
      product->multiply(weights, task, sums);
      lora.add(task, first_output + task.first_panel, sums);
      store_sums(sums, task, out);
    });
    first_output += weights.panels;
    out.data += weights.outputs();
  }
}

GatedProduct::GatedProduct(ConstRows x, const int* sources, const Runs& runs,
                           const std::vector<Matrix>& parts, Activation activation, const LoraProduct* lora)
    : parts_(parts),
      activation_(activation),
      lora_(lora),
      first_(x, sources, runs, parts[0], input_memory[0]) {
  if (parts.size() == 2) second_.emplace(x, sources, runs, parts[1], input_memory[1]);
}

void GatedProduct::store(Task task, Rows out, int expert, int experts) const {
  Sums first, second;
  first_.multiply(parts_[0].share(expert, experts), task, first);
  if (second_) second_->multiply(parts_[1].share(expert, experts), task, second);
  const int step = second_ ? 1 : 2;
  if (lora_) {
    lora_->add(task, task.first_panel / step, first, 0, step);
    lora_->add(task, (parts_[0].panels + task.first_panel) / step, second_ ? second : first, step - 1, step);
  }
  for (int row = 0; row < task.rows; ++row) {
    for (int panel = 0; panel < task.panels; panel += step) {
      const float* up = second_ ? second.at(panel, row) : first.at(panel + 1, row);
      float* to = out[task.first_row + row] + (task.first_panel + panel) / step * kPanel;
      (activate(Vec::load(first.at(panel, row)), activation_) * Vec::load(up)).store(to);
    }
  }
}

void gated_linear(ConstRows x, const std::vector<Matrix>& parts, Activation activation, Rows out,
                  const Loras& loras) {
  const LoraProduct lora(x, loras);
  const GatedProduct product(x, nullptr, Runs(x.count), parts, activation, &lora);
  for_tasks(parts[0].panels, x.count, [&](Task task) { product.store(task, out); });
}

void gate(ConstRows gates, ConstRows ups, Activation activation, Rows out) {
  parallel_for(out.count, [&](int row) {
    for (int i = 0; i < out.width; i += Vec::kSize)
      (activate(Vec::load(gates[row] + i), activation) * Vec::load(ups[row] + i)).store(out[row] + i);
  });
}

void add_bias(Rows x, const float* bias, bool gelu) {
  parallel_for(x.count, [&](int row) {
    for (int i = 0; i < x.width; i += Vec::kSize) {
      const Vec biased = Vec::load(x[row] + i) + Vec::load(bias + i);
      (gelu ? activate(biased, Activation::kGelu) : biased).store(x[row] + i);
    }
  });
}

}  // namespace gemma

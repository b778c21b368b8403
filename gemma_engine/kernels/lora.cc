// In float32 on every CPU, so that an adapter never narrows the set of replicas that give the same bits.
#include "lora.h"

#include <numeric>

#include "vec.h"

namespace gemma {
namespace {

constexpr int kTileRows = std::min(8, isa::kTileSums / 2);
constexpr int kAhead = 4096;  // bytes, which for the way up are the next task's

// out(row) += panel . x(row). Even and odd columns are summed apart, so that a lone row has two chains.
template <int kRows, class In, class Out>
GEMMA_INLINE void accumulate(const uint16_t* panel, int columns, const In& x, const Out& out) {
  const float* factors[kRows];
  for (int row = 0; row < kRows; ++row) factors[row] = x(row);
  Vec sums[kRows][2] = {};
  for (int k = 0; k < columns; k += 2, panel += 2 * kPanel) {
    prefetch<64, kSecondLevel>(panel, kAhead);
    GEMMA_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const Vec column = Vec::load(panel + odd * kPanel);
      GEMMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        sums[row][odd] = fma(column, Vec::all(factors[row][k + odd]), sums[row][odd]);
    }
  }
  GEMMA_UNROLL
  for (int row = 0; row < kRows; ++row) (Vec::load(out(row)) + (sums[row][0] + sums[row][1])).store(out(row));
}

}  // namespace

LoraProduct::LoraProduct(ConstRows x, const Loras& loras) : loras_(loras) {
  if (!loras.count) return;
  const int32_t* adapters = loras.adapters;
  rows_.resize(x.count);
  std::iota(rows_.begin(), rows_.end(), 0);
  std::stable_sort(rows_.begin(), rows_.end(), [&](int a, int b) { return adapters[a] < adapters[b]; });

  std::vector<Use> tiles;
  int hidden = 0;
  const int *const begin = rows_.data(), *const end = begin + x.count;
  for (int term = 0; term < loras.count; ++term) {
    const int adapter = loras.terms[term].adapter;
    const int* first = std::partition_point(begin, end, [&](int row) { return adapters[row] < adapter; });
    const int* last = std::partition_point(first, end, [&](int row) { return adapters[row] == adapter; });
    if (first < last) uses_.push_back({term, first, last, hidden});
    for (int count; first < last; first += count, hidden += count) {
      count = std::min<int>(kTileRows, last - first);
      tiles.push_back({term, first, first + count, hidden});
    }
  }
  hidden_.resize(hidden);
  parallel_for(tiles.size(), [&](int index) {
    const Use tile = tiles[index];
    for_row_tiles<kTileRows>(tile.end_row - tile.first_row, [&](auto count, int first) GEMMA_INLINE_LAMBDA {
      accumulate<count>(
          loras.down + int64_t{tile.term} * x.width * kPanel, x.width,
          [&](int row) { return x[tile.first_row[first + row]]; },
          [&](int row) { return hidden_[tile.first_hidden + first + row].values; });
    });
    for (int row = 0; row < tile.end_row - tile.first_row; ++row)
      for (float& value : hidden_[tile.first_hidden + row].values) value *= loras.scales[tile.term];
  });
}

void LoraProduct::add(Task task, int first_output, Sums& sums, int first_panel, int step) const {
  for (const Use& use : uses_) {
    const LoraTerm term = loras_.terms[use.term];
    const int begin = std::max(first_output, term.first_output),
              end = std::min(first_output + task.panels / step, term.first_output + term.outputs);
    if (begin >= end) continue;
    const int* rows = std::lower_bound(use.first_row, use.end_row, task.first_row);
    const int row_count = std::lower_bound(rows, use.end_row, task.first_row + task.rows) - rows;
    const Hidden* hidden = hidden_.data() + use.first_hidden + (rows - use.first_row);
    for_row_tiles<kTileRows>(row_count, [&](auto count, int first) GEMMA_INLINE_LAMBDA {
      for (int output = begin; output < end; ++output) {
        const int panel = first_panel + (output - first_output) * step;
        accumulate<count>(
            loras_.up + int64_t{term.first_up + output - term.first_output} * kLoraRank * kPanel, kLoraRank,
            [&](int row) { return hidden[first + row].values; },
            [&](int row) { return sums.at(panel, rows[first + row] - task.first_row); });
      }
    });
  }
}

}  // namespace gemma

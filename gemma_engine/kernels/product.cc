#include "product.h"

#include "bf16.h"
#include "formats.h"
#include "int8.h"

namespace gemma {
namespace {

constexpr int kPrefetchBytes = 8192;    // ahead, in all panels together
constexpr int kInputBytes = 256 << 10;  // of activations, for a task to keep in the second-level cache

GEMMA_INLINE QuantisedBlock quantise(const float* x) {
  // Compared as integers, NaN is the largest, and so reaches the result through the scale.
  int32_t peak_bits = 0;
  _Pragma("GCC unroll 1")  // or the compiler would unroll these loops in place of vectorising them
  for (int k = 0; k < kBlock; ++k) peak_bits = std::max(peak_bits, bit_cast<int32_t>(x[k]) & 0x7fffffff);
  const float peak = bit_cast<float>(peak_bits), inverse = peak > 1e-30f ? 127 / peak : 0;

  QuantisedBlock block;
  block.scale = peak / 127;
  int32_t rounded[kBlock];
  for (int k = 0; k < kBlock; ++k) rounded[k] = bit_cast<uint32_t>(x[k] * inverse + kRounder) & 0xffff;
  for (int k = 0; k < kBlock; ++k) block.values[k] = rounded[k];
  for (int half = 0; half < 2; ++half) {
    int32_t sum = 0;
    _Pragma("GCC unroll 1")
    for (int k = 0; k < kBlock / 2; ++k) sum += rounded[half * kBlock / 2 + k];
    block.half_sums[half] = int16_t(sum);
  }
  return block;
}

// The formats whose tiles take several panels at once, and round activations in their own ways.
template <class Tile, Precision kPrecision>
struct Wide {
  static constexpr int kBytes = kPrecision, kBlocks = 1;
};

template <class Format>
struct TileFor {
  using Type = isa::Tile<Format>;
  static constexpr bool kIsWide = false;
  static constexpr int kMostPanels = 4;  // for few rows: a core reads four streams a tenth faster than two
  static constexpr int kMostBlocks = 1;
};
template <class Tile, Precision kPrecision>
struct TileFor<Wide<Tile, kPrecision>> {
  using Type = Tile;
  static constexpr bool kIsWide = true;
  static constexpr int kMostPanels = Tile::kMostPanels, kMostBlocks = Tile::kMostBlocks;
};

template <class Format>
using InputOf = typename TileFor<Format>::Type::Input;
template <class Format>
constexpr int kColumns = stored_columns(Precision(Format::kBytes)) / Format::kBlocks;  // in an Input

template <class Visit>
GEMMA_INLINE void with_multiplied_format(const Matrix& weights, const Visit& visit) {
  if (weights.precision == kInt8) return visit(Wide<Int8Tile, kInt8>{});
  if (weights.precision != kBf16) return with_format(weights.precision, visit);
  if (weights.takes_bf16_dots) return visit(Wide<Bf16DotTile, kBf16>{});
  visit(Wide<WideningTile<false>, kBf16>{});
}

// Some stored blocks of some panels, and the rows that they meet.
template <class Input>
struct Strip {
  const uint8_t* weights;  // the first panel
  int64_t panel_bytes;     // 0 for one that has no partner, and so is multiplied twice
  int begin, end;
  int64_t jump;  // from each panel's `end` to what will be read next
  const Input* x;
  int stride, rows;
};

template <class Format, int kPanels, class Tile>
__attribute__((noinline)) void multiply_strip(Tile& tile, Strip<typename Tile::Input> strip, float* sums) {
  constexpr int kShare = Format::kBytes / Format::kBlocks;
  constexpr bool kTilePrefetches = std::is_base_of_v<PrefetchingTile, Tile>;
  constexpr int kAhead =
      kPrefetchBytes / kPanels / (kTilePrefetches ? 2 : 1);  // an even flow needs less lead
  const int at_once = strip.rows > kFewRows ? TileFor<Format>::kMostBlocks : 1;
  for (int64_t stored = strip.begin; stored < strip.end; stored += at_once) {
    Blocks<kPanels> blocks;
    auto& at = blocks.at;
    for (int i = 0; i < kPanels; ++i) at[i] = strip.weights + i * strip.panel_bytes + stored * Format::kBytes;
    _Pragma("GCC unroll 2")
    for (int block = 0; block < Format::kBlocks; ++block) {
      // Counted from the end of a K-quant's block, because its scales lie there and are read first.
      int64_t ahead = (block + Format::kBlocks - 1) * kShare + at_once * kAhead;
      if (ahead >= (strip.end - stored) * Format::kBytes) ahead += strip.jump;
      const auto* x = strip.x + (stored * Format::kBlocks + block) * strip.stride;
      if constexpr (TileFor<Format>::kIsWide) {
        blocks.count = std::min<int>(at_once, strip.end - stored);
        blocks.ahead = ahead;
        tile.accumulate(blocks, {x, strip.stride, strip.rows}, sums);
      } else {
        GEMMA_UNROLL
        for (int i = 0; i < kPanels; i += 2) {
          const Format a = block_at<Format>(at[i], block), b = block_at<Format>(at[i + 1], block);
          if constexpr (kTilePrefetches) {
            tile.accumulate(a, b, x, strip.rows, sums + sum_offset(i, 0), ahead);
          } else {
            for (const uint8_t* each : {at[i], at[i + 1]}) prefetch<kShare, kSecondLevel>(each, ahead);
            tile.accumulate(a, b, x, strip.rows, sums + sum_offset(i, 0));
          }
        }
      }
    }
  }
}

}  // namespace

Product::Product(const Runs& runs, const Matrix& like, Scratch& scratch) : runs_(runs), like_(like) {
  with_multiplied_format(like, [&](auto format) {
    blocks_ = like.inputs() / kColumns<decltype(format)>;
    inputs_ = scratch.get<InputOf<decltype(format)>>(size_t(blocks_) * runs.rows() + kRowPadding);
  });
}

template <class Input>
Product::Place<Input> Product::place_of(int row) const {
  const Range run = runs_[runs_.run_of(row)].rows;
  return {static_cast<Input*>(inputs_) + size_t(run.begin) * blocks_ + row - run.begin, run.size()};
}

void Product::set(int row, Range columns, const float* values) const {
  with_multiplied_format(like_, [&](auto format) {
    using Format = decltype(format);
    using Input = InputOf<Format>;
    const auto [first, stride] = place_of<Input>(row);
    Input* to = first + columns.begin / kColumns<Format> * stride;
    for (int column = 0; column < columns.size(); column += kColumns<Format>, to += stride) {
      if constexpr (TileFor<Format>::kIsWide) {
        new (to) Input(values + column);
      } else {
        new (to) Input(quantise(values + column));
      }
    }
  });
}

void Product::copy_row(int from, int to) const {
  with_multiplied_format(like_, [&](auto format) {
    using Input = InputOf<decltype(format)>;
    const Place<Input> source = place_of<Input>(from), target = place_of<Input>(to);
    for (int block = 0; block < blocks_; ++block)
      new (target.first + block * target.stride) Input(source.first[block * source.stride]);
  });
}

void Product::multiply(const Matrix& weights, Task task, Sums& sums) const {
  with_multiplied_format(weights, [&](auto format) { multiply_as<decltype(format)>(weights, task, sums); });
}

template <class Format>
void Product::multiply_as(const Matrix& weights, Task task, Sums& sums) const {
  using Tile = typename TileFor<Format>::Type;
  using Input = typename Tile::Input;
  constexpr int kMostPanels = TileFor<Format>::kMostPanels;
  const int stored = blocks_ / Format::kBlocks;
  const auto [x, stride] = place_of<Input>(task.first_row);
  for (int panel = 0; panel < task.panels; panel += 2)
    std::fill_n(sums.at(panel, 0), task.rows * kPairSums, 0.f);

  Tile tile;
  const int most_panels = TileFor<Format>::kIsWide || task.rows <= kFewRows ? kMostPanels : 2;
  const int depth = std::max<int>(1, kInputBytes / (task.rows * Format::kBlocks * sizeof(Input)));
  for (int begin = 0; begin < stored; begin += depth) {
    const int end = std::min(stored, begin + depth);
    for (int panel = 0, count; panel < task.panels; panel += count) {
      count = task.panels - panel >= most_panels ? most_panels : 2;
      // Next come the following panels, or else these panels' next columns, or else the following task's
      // panels.
      const bool is_last = panel + count >= task.panels;
      int64_t jump = count * weights.panel_bytes() - int64_t{end - (is_last ? 0 : begin)} * Format::kBytes;
      if (is_last && end < stored) jump = -panel * weights.panel_bytes();
      const int64_t apart = panel + 1 < task.panels ? weights.panel_bytes() : 0;
      const Strip<Input> strip{
          weights.panel(task.first_panel + panel), apart, begin, end, jump, x, stride, task.rows};
      (count == 2 ? multiply_strip<Format, 2, Tile>
                  : multiply_strip<Format, kMostPanels, Tile>)(tile, strip, sums.at(panel, 0));
    }
  }
}

}  // namespace gemma

#include "product.h"

#include "formats.h"
#include "vec.h"

namespace gemma {
namespace {

constexpr int kPrefetchBytes = 8192;    // ahead, in all panels together
constexpr int kFewRows = 16;            // with more, a product is bound by arithmetic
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

#ifdef GEMMA_HAS_BF16_TILE
using isa::Bf16Tile;
#else
// In float32, a column at a time.
class Bf16Tile {
 public:
  struct alignas(64) Input {
    float values[kBlock];

    explicit Input(const float* x) { std::memcpy(values, x, sizeof values); }
  };

  static constexpr int kMostPanels = std::max(2, isa::kTileVecs);

  // Whose widened weights fill half the first-level cache. The sums are loaded and stored once for all of
  // them.
  static constexpr int kMostBlocks = 3;

  // `count` consecutive blocks, whose inputs are `stride` apart. For few rows it is 1.
  template <int kPanels>
  GEMMA_INLINE void accumulate(const uint8_t* const (&blocks)[kPanels], int count, int64_t ahead,
                               const Input* x, int stride, int rows, float* sums) const {
    // Prefetches are spread through the work, since a burst of them stalls it.
    const auto stored = [&](int k, int panel) GEMMA_INLINE_LAMBDA {
      if (k % 2 == 0) prefetch<64, kSecondLevel>(blocks[panel] + k / 2 * 64, ahead);
      return Vec::load_bf16(blocks[panel] + k / 2 * 64, k % 2);
    };
    constexpr int kWide = std::min(kPanels, isa::kTileVecs), kNarrow = std::min(2, kWide);
    if (rows < kRows<kWide> / 2) return multiply<kPanels, kWide, 2>(stored, 1, x, stride, rows, sums);
    if (rows <= 2 * kRows<kNarrow>) return multiply<kPanels, kNarrow, 2>(stored, 1, x, stride, rows, sums);
    static_assert(2 * kRows<kNarrow> <= kFewRows);
    Vec widened[kMostBlocks * kBlock][kPanels];
    for (int k = 0; k < count * kBlock; k += 2) {
      GEMMA_UNROLL
      for (int i = 0; i < 2 * kPanels; ++i) widened[k + i % 2][i / 2] = stored(k + i % 2, i / 2);
    }
    multiply<kPanels, kWide, 1>([&](int k, int panel) { return widened[k][panel]; }, count, x, stride, rows,
                                sums);
  }

 private:
  template <int kVecs>
  static constexpr int kRows = std::min(8, isa::kTileSums / kVecs);

  template <int kPanels, int kVecs, int kColumns, class Column>
  static GEMMA_INLINE void multiply(const Column& column, int blocks, const Input* x, int stride, int rows,
                                    float* sums) {
    for (int panel = 0; panel < kPanels; panel += kVecs) {
      for_row_tiles<kRows<kVecs> >(rows, [&](auto count, int first) GEMMA_INLINE_LAMBDA {
        const auto at = [&](int row, int vec) { return sums + Sums::offset(panel + vec, first + row); };
        FloatTile<count, kVecs> tile;
        tile.load(at);
        for (int block = 0; block < blocks; ++block) {
          const float* factors = x[block * stride + first].values;
          if (kColumns == 1) prefetch<count * sizeof(Input)>(factors, count * sizeof(Input));
          _Pragma("GCC unroll 1")  // in a longer body, GCC mixes up the columns' work and spills sums
          for (int k = 0; k < kBlock; k += kColumns) {
            GEMMA_UNROLL
            for (int i = 0; i < kColumns; ++i) {
              tile.add([&](int vec) { return column(block * kBlock + k + i, panel + vec); }, factors + k + i,
                       kBlock);
            }
          }
        }
        tile.store(at);
      });
    }
  }
};
#endif

template <class Format>
constexpr bool kIsFloat = std::is_same_v<Format, Bf16>;

template <class Format>
struct TileFor {
  using Type = isa::Tile<Format>;
  static constexpr int kMostPanels = 4;  // for few rows: a core reads four streams a tenth faster than two
};
template <>
struct TileFor<Bf16> {
  using Type = Bf16Tile;
  static constexpr int kMostPanels = Bf16Tile::kMostPanels;
};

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
  constexpr int kShare = Format::kBytes / Format::kBlocks,
                kAtOnce = kIsFloat<Format> ? Bf16Tile::kMostBlocks : 1;
  const int at_once = strip.rows > kFewRows ? kAtOnce : 1;
  for (int64_t stored = strip.begin; stored < strip.end; stored += at_once) {
    const uint8_t* at[kPanels];
    for (int i = 0; i < kPanels; ++i) at[i] = strip.weights + i * strip.panel_bytes + stored * Format::kBytes;
    _Pragma("GCC unroll 2")
    for (int block = 0; block < Format::kBlocks; ++block) {
      // Counted from the end of a K-quant's block, because its scales lie there and are read first.
      int64_t ahead = (block + Format::kBlocks - 1) * kShare + at_once * kPrefetchBytes / kPanels;
      if (ahead >= (strip.end - stored) * Format::kBytes) ahead += strip.jump;
      const auto* x = strip.x + (stored * Format::kBlocks + block) * strip.stride;
      if constexpr (kIsFloat<Format>) {
        tile.accumulate(at, std::min<int>(at_once, strip.end - stored), ahead, x, strip.stride, strip.rows,
                        sums);
      } else {
        GEMMA_UNROLL
        for (int i = 0; i < kPanels; i += 2) {
          for (const uint8_t* each : {at[i], at[i + 1]}) prefetch<kShare, kSecondLevel>(each, ahead);
          tile.accumulate(block_at<Format>(at[i], block), block_at<Format>(at[i + 1], block), x, strip.rows,
                          sums + Sums::offset(i, 0));
        }
      }
    }
  }
}

}  // namespace

Product::Product(ConstRows x, const int* sources, Runs runs, Precision precision, Scratch& scratch)
    : precision_(precision), blocks_(x.width / kBlock), runs_(std::move(runs)) {
  with_format(precision, [&](auto format) {
    using Input = typename TileFor<decltype(format)>::Type::Input;
    Input* inputs = scratch.get<Input>(size_t(blocks_) * runs_.starts.back() + kRowPadding);
    parallel_for(runs_.starts.back(), [&](int row) {
      const int run = runs_.run_of(row), first = runs_.starts[run], stride = runs_.length(run);
      const float* from = x[sources ? sources[row] : row];
      Input* to = inputs + size_t(first) * blocks_ + row - first;
      for (int block = 0; block < blocks_; ++block, to += stride) {
        if constexpr (kIsFloat<decltype(format)>) {
          new (to) Input(from + block * kBlock);
        } else {
          new (to) Input(quantise(from + block * kBlock));
        }
      }
    });
    inputs_ = inputs;
  });
}

void Product::multiply(const Matrix& weights, Task task, Sums& sums) const {
  with_format(precision_, [&](auto format) { multiply_as<decltype(format)>(weights, task, sums); });
}

template <class Format>
void Product::multiply_as(const Matrix& weights, Task task, Sums& sums) const {
  using Tile = typename TileFor<Format>::Type;
  using Input = typename Tile::Input;
  constexpr int kMostPanels = TileFor<Format>::kMostPanels;
  const int run = runs_.run_of(task.first_row), first = runs_.starts[run], stored = blocks_ / Format::kBlocks;
  const Input* x = static_cast<const Input*>(inputs_) + size_t(first) * blocks_ + task.first_row - first;
  for (int panel = 0; panel < task.panels; panel += 2)
    std::fill_n(sums.at(panel, 0), task.rows * kPairSums, 0.f);

  Tile tile;
  const int depth = std::max<int>(1, kInputBytes / (task.rows * Format::kBlocks * sizeof(Input)));
  for (int begin = 0; begin < stored; begin += depth) {
    const int end = std::min(stored, begin + depth);
    for (int panel = 0, count; panel < task.panels; panel += count) {
      count =
          task.panels - panel >= kMostPanels && (kIsFloat<Format> || task.rows <= kFewRows) ? kMostPanels : 2;
      // Next come the following panels, or else these panels' next columns, or else the following task's
      // panels.
      const bool is_last = panel + count >= task.panels;
      int64_t jump = count * weights.panel_bytes() - int64_t{end - (is_last ? 0 : begin)} * Format::kBytes;
      if (is_last && end < stored) jump = -panel * weights.panel_bytes();
      const int64_t apart = panel + 1 < task.panels ? weights.panel_bytes() : 0;
      const Strip<Input> strip{
          weights.panel(task.first_panel + panel), apart, begin, end, jump, x, runs_.length(run), task.rows};
      (count == 2 ? multiply_strip<Format, 2, Tile>
                  : multiply_strip<Format, kMostPanels, Tile>)(tile, strip, sums.at(panel, 0));
    }
  }
}

}  // namespace gemma

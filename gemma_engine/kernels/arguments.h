// From XLA's buffers to what the kernels take. Every shape and index is checked, so that no kernel has to.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace gemma {

namespace ffi = xla::ffi;
using Int = ffi::BufferR0<ffi::S32>;
using Ints = ffi::BufferR1<ffi::S32>;
using IntTable = ffi::BufferR2<ffi::S32>;
using IntTables = ffi::BufferR3<ffi::S32>;
using BitTable = ffi::BufferR2<ffi::U16>;
using Floats = ffi::BufferR1<ffi::F32>;
using FloatTable = ffi::BufferR2<ffi::F32>;
using FloatTables = ffi::BufferR3<ffi::F32>;
using Packed = ffi::BufferR4<ffi::U8>;
using Panels = ffi::BufferR3<ffi::F16>;
using Pages = ffi::Buffer<ffi::S16, 6>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

inline int64_t index(int64_t value, int64_t size, const char* what) {
  if (0 <= value && value < size) return value;
  throw std::invalid_argument(std::string(what) + " " + std::to_string(value) + " is not in [0, " +
                              std::to_string(size) + ")");
}

template <class Buffer>
int size(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

inline int value(Int scalar) { return *scalar.typed_data(); }

template <class Table>
auto rows(Table table, Int count) {
  using Element = std::remove_pointer_t<decltype(table.typed_data())>;
  index(value(count), size(table, 0) + 1, "row count");
  return RowsOf<Element>{table.typed_data(), value(count), size(table, 1)};
}

inline Rows rows(FloatTable table, Int count, int width) {
  require(size(table, 1) == width && width % 16 == 0, "rows have the wrong width");
  return rows(table, count);
}

inline const int32_t* per_row(Ints values, Int count) {
  index(value(count), size(values, 0) + 1, "row count");
  return values.typed_data();
}

Matrix matrix(Packed stack, int layer, bool bf16_dots);

// One layer's. An empty stack stands for a vector that the model lacks.
const float* vector_of(FloatTable stack, Int layer, int width);

// The arguments of a kernel that takes formulas or matrices, whose number of buffers varies. They are read in
// the order in which `Call`, in ops/call.py, wrote them.
class Arguments {
 public:
  Arguments(ffi::RemainingArgs buffers, ffi::Span<const int32_t> integers, ffi::Span<const float> numbers)
      : buffers_(buffers), integers_(integers), numbers_(numbers) {}

  template <class Buffer>
  Buffer next() {
    auto found = buffers_.get<Buffer>(index(next_buffer_++, buffers_.size(), "argument"));
    require(found.has_value(), "an argument has the wrong type or rank");
    return found.value();
  }
  int integer() { return integers_[index(next_integer_++, integers_.size(), "integer")]; }
  float number() { return numbers_[index(next_number_++, numbers_.size(), "number")]; }

  Formula formula(Int count);
  Linear linear(Int layer, Int count);
  GatedMlp gated_mlp(Int layer, Int count, int experts = 1);

 private:
  Formula::Step step(Int count, std::vector<int>& widths);
  std::vector<Matrix> parts(Int layer);
  Loras loras(Int layer, Int count, int inputs);

  ffi::RemainingArgs buffers_;
  ffi::Span<const int32_t> integers_;
  ffi::Span<const float> numbers_;
  int next_buffer_ = 0, next_integer_ = 0, next_number_ = 0;
};

}  // namespace gemma

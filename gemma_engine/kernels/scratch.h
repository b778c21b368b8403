#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "kernels.h"

namespace gemma {

// Uninitialised, aligned memory that only grows. Kept in a thread_local, it costs a step no page faults.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    if (count * sizeof(T) > bytes_) {
      data_.reset(operator new(count * sizeof(T), kAlignment));
      bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(data_.get());
  }

  template <class T = float>
  RowsOf<T> rows(int count, int width) {
    return {get<T>(size_t(count) * width), count, width};
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { operator delete(data, kAlignment); }
  };

  std::unique_ptr<void, Free> data_;
  size_t bytes_ = 0;
};

}  // namespace gemma

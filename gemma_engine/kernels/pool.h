// The kernels' own threads. XLA's pool may run its tasks one at a time, so it cannot be waited on.
#pragma once

#include <atomic>
#include <cstdint>

namespace gemma {

void set_threads(int count);  // the caller counts as one
int threads();

// Set after each body and cleared by the watchdog, since a whole job may take minutes. It is written only
// when clear, so the threads share its cache line.
extern std::atomic<bool> has_progressed;

using RangeTask = void (*)(const void* closure, int begin, int end);
void run_ranges(int count, RangeTask task, const void* closure);

// Calls body(0) to body(count - 1), in any order and on any thread. Bodies may not nest.
template <class Body>
void parallel_for(int count, const Body& body) {
  auto run = [](const void* closure, int begin, int end) {
    for (int index = begin; index < end; ++index) {
      (*static_cast<const Body*>(closure))(index);
      if (!has_progressed.load(std::memory_order_relaxed)) has_progressed = true;
    }
  };
  run_ranges(count, run, &body);
}

}  // namespace gemma

// The kernels' own threads. XLA's pool may run its tasks one at a time, so it cannot be waited on.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <shared_mutex>
#include <vector>

namespace gemma {

struct Range {
  int begin, end;

  int size() const { return end - begin; }
  // The part of it from the fraction `first` / `parts` to `last` / `parts`. The first part is never empty.
  Range cut(int64_t first, int64_t last, int parts) const {
    const auto at = [&](int64_t part) { return begin + int((size() * part + parts - 1) / parts); };
    return {at(first), at(last)};
  }
};

// The threads of one NUMA node. Thread 0 is whichever calls the kernels.
struct Node {
  int id;  // the system's
  Range threads;
};

// Jobs are cut for these. While a profile is taken, they are the ones that it pretends to have.
int threads();
const std::vector<Node>& nodes();

// Held for the whole of a kernel, since an engine that loads meanwhile may want other threads.
[[nodiscard]] std::shared_lock<std::shared_mutex> keep_threads();

// Set after each body and cleared by the watchdog, since a whole job may take minutes. It is written only
// when clear, so the threads share its cache line.
extern std::atomic<bool> has_progressed;

constexpr int kMostTasks = 65535;  // a longer job has several bodies in each task

using RangeTask = void (*)(const void* closure, Range range);
void run_job(int count, RangeTask task, const void* closure);

// One job: calls body(0) to body(count - 1), in any order. Bodies may not nest.
template <class Body>
void parallel_for(int count, const Body& body) {
  auto run = [](const void* closure, Range range) {
    for (int index = range.begin; index < range.end; ++index) {
      (*static_cast<const Body*>(closure))(index);
      if (!has_progressed.load(std::memory_order_relaxed)) has_progressed = true;
    }
  };
  run_job(count, run, &body);
}

// One job: for each node, calls body(node, 0) to body(node, count_of(node) - 1) on that node's threads.
template <class Count, class Body>
void parallel_for_nodes(const Count& count_of, const Body& body) {
  const std::vector<Node>& all = nodes();
  if (all.size() == 1) return parallel_for(count_of(0), [&](int index) { body(0, index); });

  // Tasks are dealt evenly and never leave their node. So a task's number tells the node that will run it.
  int each = 0;
  for (size_t node = 0; node < all.size(); ++node)
    each = std::max(each, (count_of(node) - 1) / all[node].threads.size() + 1);
  each = std::min(each, kMostTasks / threads());
  parallel_for(each * threads(), [&](int task) {
    int node = 0;
    while (task >= each * all[node].threads.end) ++node;
    const int own = task - each * all[node].threads.begin;
    const Range bodies = Range{0, count_of(node)}.cut(own, own + 1, each * all[node].threads.size());
    for (int index = bodies.begin; index < bodies.end; ++index) body(node, index);
  });
}

}  // namespace gemma

// How a product is cut into tasks, and which NUMA node runs each. No cut changes a sum.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "isa/common.h"
#include "pool.h"

namespace gemma {

constexpr int kTaskPanels =
    8;  // take turns at the same activations, while those are in the second-level cache

// The panels of a matrix that a node holds and multiplies. They start at an even one.
inline Range panels_of(const Node& node, int panels) {
  const Range pairs = Range{0, divide_up(panels, 2)}.cut(node.threads.begin, node.threads.end, threads());
  return {std::min(panels, 2 * pairs.begin), std::min(panels, 2 * pairs.end)};
}

// Rows that are stored together, and meet the same matrix.
struct Run {
  Range rows;
  int expert;      // 0 for a dense layer
  Range siblings;  // all the runs of that expert
};

class Runs {
 public:
  Runs() = default;
  explicit Runs(int rows) { add(rows, 0); }

  int count() const { return runs_.size(); }
  int rows() const { return runs_.empty() ? 0 : runs_.back().rows.end; }
  const Run& operator[](int run) const { return runs_[run]; }
  int run_of(int row) const {
    const auto is_before = [&](const Run& run) { return run.rows.end <= row; };
    return std::partition_point(runs_.begin(), runs_.end(), is_before) - runs_.begin();
  }

  // In runs of nearly equal length, so that none is too short to repay unpacking the weights.
  void add(int added, int expert) {
    const int runs = divide_up(added, kRunRows), end = rows() + added;
    if (runs == 0) return;
    const int length = divide_up(divide_up(added, runs), 4) * 4;
    const Range siblings{count(), count() + divide_up(added, length)};
    while (rows() < end) runs_.push_back({{rows(), std::min(end, rows() + length)}, expert, siblings});
  }

 private:
  std::vector<Run> runs_;
};

// Some panels of a matrix, and some of one run's rows.
struct Task {
  int first_panel, panels, first_row, rows;
  int run = 0, part = 0;
};

// Several tasks for each thread, so that all end together. Where panels are too few for that, rows are cut
// too.
struct TaskSize {
  int panels, cuts;

  TaskSize(int all_panels, const Runs& runs) {
    panels = std::clamp(all_panels * runs.count() / (8 * threads()) / 2 * 2, 2, kTaskPanels);
    const int tasks = divide_up(all_panels, panels) * runs.count();
    // Each cut unpacks the same weights again, so it is short only where a thread would otherwise be idle.
    const int fewest_rows = tasks < threads() ? 4 : 16;
    const int most_cuts = std::max(1, runs.rows() / runs.count() / fewest_rows);
    cuts = std::min(divide_up(4 * threads(), tasks), most_cuts);
  }
};

// One job: calls body(task) for all the panels of each part, in every run. An expert's runs follow each other
// at the same panels, while those are in the caches.
template <class Body>
void for_tasks(const std::vector<int>& part_panels, const Runs& runs, const Body& body) {
  if (runs.count() == 0) return;
  int all_panels = 0;
  for (int panels : part_panels) all_panels += panels;
  const TaskSize size(all_panels, runs);

  // A node's share of each part is cut into strips, which are a task wide.
  const int parts = part_panels.size();
  std::vector<Range> shares;
  std::vector<int> strips(nodes().size());
  for (size_t node = 0; node < strips.size(); ++node) {
    for (int panels : part_panels) {
      shares.push_back(panels_of(nodes()[node], panels));
      strips[node] += divide_up(shares.back().size(), size.panels);
    }
  }
  const auto tasks_of = [&](int node) { return strips[node] * runs.count() * size.cuts; };

  parallel_for_nodes(tasks_of, [&](int node, int index) {
    const int cut = index % size.cuts, uncut = index / size.cuts;
    const Range siblings = runs[uncut / strips[node]].siblings;
    const int in_expert = uncut - siblings.begin * strips[node];
    const int run = siblings.begin + in_expert % siblings.size();

    int strip = in_expert / siblings.size(), part = 0;
    const Range* share = &shares[node * parts];
    for (; strip * size.panels >= share->size(); ++share, ++part)
      strip -= divide_up(share->size(), size.panels);

    const Range all = runs[run].rows, fours = Range{0, divide_up(all.size(), 4)}.cut(cut, cut + 1, size.cuts);
    if (fours.size() == 0) return;
    const int first_row = all.begin + 4 * fours.begin, first_panel = share->begin + strip * size.panels;
    body(Task{first_panel, std::min(size.panels, share->end - first_panel), first_row,
              std::min(4 * fours.size(), all.end - first_row), run, part});
  });
}

// Lets the task that completes a group of a run's columns go on with them, which saves a job.
class Completion {
 public:
  Completion(const Runs& runs, int groups) : runs_(runs), groups_(groups), done_(runs.count() * groups) {}

  // Whether that many more columns of the task's rows were the last of the group's `width`.
  bool adds_last(const Task& task, int group, int columns, int width) {
    const int added = task.rows * columns;
    return (done_[task.run * groups_ + group] += added) == runs_[task.run].rows.size() * width;
  }

 private:
  const Runs& runs_;
  int groups_;
  std::vector<std::atomic<int>> done_;
};

// Calls body(group, count) for each group of `width` that the columns reach into, with how many lie in it.
template <class Body>
void for_groups(Range columns, int width, const Body& body) {
  for (int group = columns.begin / width; group * width < columns.end; ++group)
    body(group, std::min(columns.end, (group + 1) * width) - std::max(columns.begin, group * width));
}

}  // namespace gemma

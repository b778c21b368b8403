// Threads claim ranges from one counter, and the caller waits only for ranges that were claimed. So a
// thread that the system has descheduled, as it will on cores shared with Ray, delays nobody unless
// it holds work.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace gemma {
namespace {

using std::chrono::microseconds;

// Waking a thread takes about 50 us, as long as a small product, so a wait begins by spinning.
class Signal {
 public:
  template <class Condition>
  void await(microseconds spin, const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + spin;
    while (!holds()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, holds);
      --sleepers_;
      return;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard between_check_and_sleep(mutex_); }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

class Pool {
 public:
  int size() const { return size_; }

  void resize(int size) {
    std::lock_guard one_caller(caller_);
    if (size == size_) return;
    stopping_ = true;
    work_posted_.notify();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    size_ = size;
    for (int i = 1; i < size; ++i) workers_.emplace_back([this] { serve(); });
  }

  void run(int count, RangeTask task, const void* closure) {
    if (count <= 1 || size_ == 1) return task(closure, 0, count);
    std::lock_guard one_caller(caller_);
    task_ = task;
    closure_ = closure;
    std::fegetenv(&float_mode_);
    unfinished_ = count;
    unclaimed_ = Range{0, count};
    work_posted_.notify();
    for (Range range; claim(range);) finish(range);
    work_finished_.await(kCallerSpin, [this] { return unfinished_ == 0; });
  }

 private:
  static constexpr microseconds kWorkerSpin{200}, kCallerSpin{200};

  struct alignas(8) Range {
    int32_t begin, end;
  };

  // Long ranges first, so that memory is read in long streams; short ones last, so that all end together.
  bool claim(Range& claimed) {
    Range open = unclaimed_;
    while (open.begin < open.end) {
      claimed = {open.begin, open.begin + std::max(1, (open.end - open.begin) / (2 * size_))};
      if (unclaimed_.compare_exchange_weak(open, Range{claimed.end, open.end})) return true;
    }
    return false;
  }

  void finish(Range range) {
    task_(closure_, range.begin, range.end);
    if ((unfinished_ -= range.end - range.begin) == 0) work_finished_.notify();
  }

  void serve() {
    while (!stopping_) {
      work_posted_.await(kWorkerSpin, [this] {
        const Range open = unclaimed_;
        return open.begin < open.end || stopping_;
      });
      // A job's fields may be read only while holding a range of it, which keeps its caller waiting.
      for (Range range; claim(range);) {
        std::fesetenv(&float_mode_);  // XLA flushes denormals on its thread; results must not tell which ran
        finish(range);
      }
    }
  }

  std::mutex caller_;
  std::vector<std::thread> workers_;
  std::atomic<int> size_{1};
  std::atomic<bool> stopping_{false};
  Signal work_posted_, work_finished_;

  RangeTask task_ = nullptr;
  const void* closure_ = nullptr;
  std::fenv_t float_mode_;
  alignas(64) std::atomic<Range> unclaimed_{Range{0, 0}};
  alignas(64) std::atomic<int> unfinished_{0};
};

std::atomic<uint32_t> finished_jobs{0};

Pool& pool() {
  static Pool* const never_destroyed = new Pool;  // a step may still be running when the process exits
  return *never_destroyed;
}

}  // namespace

void set_threads(int count) { pool().resize(std::max(1, count)); }
int threads() { return pool().size(); }

void run_ranges(int count, RangeTask task, const void* closure) {
  pool().run(count, task, closure);
  ++finished_jobs;
}

}  // namespace gemma

GEMMA_EXPORT void gemma_set_threads(int count) { gemma::set_threads(count); }
GEMMA_EXPORT uint32_t gemma_progress() { return gemma::finished_jobs; }

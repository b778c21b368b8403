// A job is dealt out as one range for each thread. A thread takes from the front of its own, so that it reads
// memory in one long stream, and then steals from the backs of its neighbours'. Ranges and counts of finished
// work each have a cache line of their own, so there is none that all threads write.
//
// The caller waits only for work that was claimed. So a thread that the system has descheduled, as it will on
// cores shared with Ray, delays nobody unless it holds work.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace gemma {
namespace {

// Leaves the core to its other hardware thread for a moment.
void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most cores
#endif
}

// Waking a thread takes about 50 us, as long as a small product, so a wait begins by spinning.
class Signal {
 public:
  template <class Condition>
  void await(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (; !holds(); pause()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      is_asleep_ = true;
      changed_.wait(lock, holds);
      is_asleep_ = false;
      return;
    }
  }

  void notify() {
    if (!is_asleep_) return;
    {
      std::lock_guard between_check_and_sleep(mutex_);
    }
    changed_.notify_one();
  }

 private:
  static constexpr std::chrono::microseconds kSpin{200};

  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

struct alignas(8) Range {
  int32_t begin = 0, end = 0;

  int size() const { return end - begin; }
};

// One thread's share. 128 bytes apart, because Intel's cores fetch cache lines in pairs.
struct Share {
  alignas(128) std::atomic<Range> unclaimed{Range{}};
  Signal posted;
  alignas(128) std::atomic<uint64_t> finished{0};  // by this thread, in all jobs

  // Long ranges first and short ones last, so that all threads end together.
  bool claim(bool is_owner, Range& claimed) {
    for (Range open = unclaimed; open.size() > 0;) {
      const int size = std::max(1, open.size() / 3);
      claimed = is_owner ? Range{open.begin, open.begin + size} : Range{open.end - size, open.end};
      const Range left = is_owner ? Range{claimed.end, open.end} : Range{open.begin, claimed.begin};
      if (unclaimed.compare_exchange_weak(open, left)) return true;
    }
    return false;
  }
};

class Pool {
 public:
  int size() const { return size_; }

  void resize(int size) {
    std::lock_guard one_caller(caller_);
    if (size == size_) return;
    stopping_ = true;
    for (int i = 1; i < size_; ++i) shares_[i].posted.notify();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    size_ = size;
    shares_ = std::make_unique<Share[]>(size);
    posted_ = 0;
    for (int i = 1; i < size; ++i) workers_.emplace_back([this, i] { serve(i); });
  }

  void run(int count, RangeTask task, const void* closure) {
    if (count <= 1 || size_ == 1) return task(closure, 0, count);
    std::lock_guard one_caller(caller_);
    task_ = task;
    closure_ = closure;
    std::fegetenv(&float_mode_);
    posted_ += count;
    const int64_t sharers = std::min<int>(count, size_);
    // One fence for all the stores lets their cache misses overlap.
    for (int i = 0; i < sharers; ++i) {
      const Range range{int(i * int64_t{count} / sharers), int((i + 1) * int64_t{count} / sharers)};
      shares_[i].unclaimed.store(range, std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int i = 1; i < sharers; ++i) shares_[i].posted.notify();
    work(0, sharers);
    all_finished_.await([this] { return finished() == posted_; });
  }

 private:
  static constexpr int kNeighbours = 8;  // whose ranges a worker looks at. The caller looks at all

  void work(int self, int shares) {
    for (int i = 0; i < shares; ++i) {
      for (Range range; shares_[(self + i) % size_].claim(i == 0, range);) {
        // A job's fields may be read only while holding a range of it, which keeps its caller waiting.
        if (self)
          std::fesetenv(&float_mode_);  // XLA flushes denormals; results must not tell which thread ran
        task_(closure_, range.begin, range.end);
        shares_[self].finished += range.size();
        if (self) all_finished_.notify();
      }
    }
  }

  uint64_t finished() const {
    uint64_t total = 0;
    for (int i = 0; i < size_; ++i) total += shares_[i].finished;
    return total;
  }

  void serve(int self) {
    Share& own = shares_[self];
    while (!stopping_) {
      own.posted.await([&] { return own.unclaimed.load().size() > 0 || stopping_; });
      work(self, std::min<int>(kNeighbours, size_));
    }
  }

  std::mutex caller_;
  uint64_t posted_ = 0;
  std::vector<std::thread> workers_;

  alignas(128) std::atomic<int> size_{1};
  std::atomic<bool> stopping_{false};
  std::unique_ptr<Share[]> shares_;

  alignas(128) RangeTask task_ = nullptr;
  const void* closure_ = nullptr;
  std::fenv_t float_mode_;
  alignas(128) Signal all_finished_;
};

Pool& pool() {
  static Pool* const never_destroyed = new Pool;  // a step may still be running when the process exits
  return *never_destroyed;
}

}  // namespace

alignas(128) std::atomic<bool> has_progressed{false};

void set_threads(int count) { pool().resize(std::max(1, count)); }
int threads() { return pool().size(); }

void run_ranges(int count, RangeTask task, const void* closure) { pool().run(count, task, closure); }

}  // namespace gemma

GEMMA_EXPORT void gemma_set_threads(int count) { gemma::set_threads(count); }
GEMMA_EXPORT uint32_t gemma_progress() {
  static std::atomic<uint32_t> changes{0};
  return changes += gemma::has_progressed.exchange(false);
}

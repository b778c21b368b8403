// How a thread waits for another. Waking one takes about 50 us, as long as a small product.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace gemma {

// Leaves the core to its other hardware thread for a moment.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most cores
#endif
}

// Whether the condition came to hold in that time.
template <class Condition, class Rest>
bool poll(const Condition& holds, std::chrono::microseconds time, const Rest& rest) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  for (; !holds(); rest()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

// For the gap between two jobs of a step.
template <class Condition>
bool spin_until(const Condition& holds) {
  return poll(holds, std::chrono::microseconds(50), relax);
}

class Signal {
 public:
  // Stays awake through the gap between two steps, though it gives its core to any thread that wants it.
  template <class Condition>
  void await(const Condition& holds) {
    if (poll(holds, std::chrono::milliseconds(20), std::this_thread::yield)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void notify() {
    if (!sleepers_) return;
    {
      std::lock_guard between_check_and_sleep(mutex_);
    }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace gemma

#pragma once

#include <sched.h>

#include <atomic>

namespace gpunb {

// For sections of a few dozen nanoseconds that the GIL mostly serialises already: one atomic
// instruction, where a mutex takes two.
class SpinLock {
 public:
  void lock() noexcept {
    while (held_.exchange(true, std::memory_order_acquire)) {
      while (held_.load(std::memory_order_relaxed)) sched_yield();
    }
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace gpunb

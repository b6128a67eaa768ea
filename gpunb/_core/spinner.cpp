// Lets a thread wait for another without sleeping. Python cannot, since a loop of its own needs the GIL.
#include <algorithm>
#include <atomic>
#include <chrono>

#include "bindings.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

using Clock = std::chrono::steady_clock;

// After a spin in vain, this many waits at most go without one.
constexpr unsigned kMostSkipped = 256;

// Counts the times that a thread has given up the GIL to wait.
std::atomic<uint64_t> waits{0};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Belongs to the one thread that calls spin(). Both methods are called with the GIL.
class Spinner {
 public:
  void stop() { stopped_at_ = waits + 1; }

  // The thread that stops a spin still has the GIL, and asking for it then would mean sleeping after all.
  // So the spin goes on until some thread has given up the GIL to wait, or for `grace` seconds.
  void spin(double seconds, double grace) {
    if (skips_left_) {
      --skips_left_;
      ++waits;
      return;
    }
    stopped_at_ = 0;
    const nb::gil_scoped_release unlocked;
    ++waits;
    const bool is_stopped = spin_until(seconds, [&] { return stopped_at_ != 0; });
    if (is_stopped) spin_until(grace, [&] { return waits >= stopped_at_; });
    // Long waits, or too few cores for both threads, make spinning a waste.
    skips_left_ = is_stopped ? 0 : next_skips_;
    next_skips_ = is_stopped ? 0 : std::min(2 * next_skips_ + 1, kMostSkipped);
  }

 private:
  template <class IsOver>
  static bool spin_until(double seconds, IsOver is_over) {
    const auto end = Clock::now() + std::chrono::duration<double>(seconds);
    while (!is_over()) {
      if (Clock::now() > end) return false;
      relax();
    }
    return true;
  }

  std::atomic<uint64_t> stopped_at_{0};
  unsigned skips_left_ = 0, next_skips_ = 0;
};

}  // namespace

void bind_spinner(nb::module_& module) {
  nb::class_<Spinner>(module, "Spinner")
      .def(nb::init<>())
      .def("stop", &Spinner::stop)
      .def("spin", &Spinner::spin);
}

}  // namespace gpunb

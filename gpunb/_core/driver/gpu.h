#pragma once

#include <atomic>
#include <vector>

#include "driver/driver.h"

namespace gpunb::pooling {

// One CUDA device and its primary context. The context is made by the first Scope, and no sooner.
class Gpu {
 public:
  // Makes the device current for this thread, and lifts the ban that another thread's graph capture puts
  // on calls that do not disturb it. Does nothing for null, which stands for the host.
  class Scope {
   public:
    explicit Scope(Gpu* gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false, relaxed_ = false;
    int capture_mode_ = cu::kCaptureModeRelaxed;
  };

  // Both start the driver. Devices are never destroyed.
  static int count();
  static Gpu& at(int ordinal);

  int ordinal() const { return ordinal_; }
  size_t total() const;
  bool supports(int attribute) const;
  bool has_context() const;
  // Whether a call that takes no stream, or a default stream, would reach this device.
  bool is_current() const noexcept;

  // This device, then those that can reach its memory.
  std::vector<Gpu*> with_peers();

 private:
  explicit Gpu(int ordinal) : ordinal_(ordinal) {}

  const int ordinal_;
  std::atomic<cu::Handle> context_{nullptr};
};

}  // namespace gpunb::pooling

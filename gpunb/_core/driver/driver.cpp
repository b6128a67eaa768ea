#include "driver/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace gpunb::pooling::cu {
namespace {

std::atomic<bool> forked{false};

void* library() noexcept {
  static std::atomic<void*> handle{nullptr};
  if (handle) return handle;
  void* opened = dlopen("libcuda.so.1", RTLD_NOW);
  if (opened && !handle.exchange(opened)) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return opened;
}

}  // namespace

void* find_call(const char* name) noexcept { return library() ? dlsym(library(), name) : nullptr; }

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

void fail(const char* call, Status status) {
  const char* name = "error";
  error_name.attempt(status, &name);
  std::string message =
      std::string(call) + ": " + (name ? name : "error") + " (" + std::to_string(status) + ")";
  if (!library()) {
    message = "there is no CUDA driver (libcuda.so.1)";
  } else if (is_forked_child()) {
    message = "CUDA cannot be used in a process that was forked after CUDA had started";
  } else if (!find_call(call)) {
    message = std::string("this driver has no ") + call + "; gpunb's pool needs CUDA 12.0 or later";
  }
  throw Failure(status == kOutOfMemory ? Failure::Cause::kExhausted : Failure::Cause::kOther, status,
                message);
}

}  // namespace gpunb::pooling::cu

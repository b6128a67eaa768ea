#include "driver/gpu.h"

namespace gpunb::pooling {

Gpu::Scope::Scope(Gpu* gpu) {
  if (!gpu) return;
  if (!gpu->is_current()) {
    cu::Handle context = gpu->context_;
    if (!context) cu::retain_context(&context, gpu->ordinal_);
    gpu->context_ = context;
    cu::push_context(context);
    pushed_ = true;
  }
  relaxed_ = cu::exchange_capture_mode.attempt(&capture_mode_) == cu::kSuccess;
}

Gpu::Scope::~Scope() {
  if (relaxed_) cu::exchange_capture_mode.attempt(&capture_mode_);
  cu::Handle context;
  if (pushed_) cu::pop_context.attempt(&context);
}

int Gpu::count() {
  int count = 0;
  cu::init(0);
  cu::device_count(&count);
  return count;
}

Gpu& Gpu::at(int ordinal) {
  static const auto* gpus = [] {
    const int total = count();
    auto* all = new std::vector<Gpu*>;
    for (int each = 0; each < total; ++each) all->push_back(new Gpu(each));
    return all;
  }();
  return *gpus->at(ordinal);
}

size_t Gpu::total() const {
  size_t bytes = 0;
  cu::device_total(&bytes, ordinal_);
  return bytes;
}

bool Gpu::supports(int attribute) const {
  int value = 0;
  cu::device_attribute(&value, attribute, ordinal_);
  return value;
}

bool Gpu::has_context() const {
  unsigned flags = 0;
  int active = 0;
  cu::context_state(ordinal_, &flags, &active);
  return active;
}

bool Gpu::is_current() const noexcept {
  cu::Handle current = nullptr;
  cu::current_context.attempt(&current);
  return current && current == context_.load(std::memory_order_relaxed);
}

std::vector<Gpu*> Gpu::with_peers() {
  std::vector<Gpu*> gpus{this};
  for (int other = 0, total = count(); other < total; ++other) {
    int can_reach = 0;
    if (other != ordinal_) cu::can_access_peer(&can_reach, other, ordinal_);
    if (can_reach) gpus.push_back(&at(other));
  }
  return gpus;
}

}  // namespace gpunb::pooling

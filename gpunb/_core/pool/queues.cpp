#include "pool/queues.h"

#include <thread>

namespace gpunb::pooling {
namespace {

std::atomic<int> announced_captures{0}, fences{0};

// Counts down, to stay clear of the driver's own numbers.
uint64_t per_thread_stream_id() {
  static std::atomic<uint64_t> next{UINT64_MAX};
  thread_local const uint64_t id = next--;
  return id;
}

// Whether the handle is sure to mean, on this thread, the stream that it meant when the queue was opened.
bool is_in_reach(const Queue& queue) {
  if (queue.identity.handle == cu::kPerThreadStream) return queue.identity.stream == per_thread_stream_id();
  return queue.anchor || queue.identity.handle <= cu::kLegacyStream;
}

// For the legacy stream: whether any blocking stream is.
bool is_capturing(cu::Stream stream) {
  int state = 0;
  const cu::Status status = cu::is_capturing.attempt(stream, &state);
  if (status == cu::kCaptureImplicit) return true;
  if (status) cu::fail(cu::is_capturing.name, status);
  return state;
}

// True until the graph being captured, and every executable made from it, has gone.
std::shared_ptr<std::atomic<bool>> watch_graph(cu::Stream stream) {
  using Flag = std::shared_ptr<std::atomic<bool>>;
  const Flag is_alive = std::make_shared<std::atomic<bool>>(true);
  int state = 0;
  cu::Handle graph = nullptr, object = nullptr;
  cu::capture_info(stream, &state, nullptr, &graph, nullptr, nullptr);
  // A capture that has been broken makes no graph.
  if (state != cu::kCaptureActive) return std::make_shared<std::atomic<bool>>(false);

  auto graphs_copy = std::make_unique<Flag>(is_alive);
  const auto on_destroy = [](void* copy) { **std::unique_ptr<Flag>(static_cast<Flag*>(copy)) = false; };
  cu::create_user_object(&object, graphs_copy.get(), on_destroy, 1, cu::kNoDestructorSync);
  graphs_copy.release();
  if (const cu::Status status = cu::give_to_graph.attempt(graph, object, 1, cu::kMoveReference)) {
    cu::release_user_object.attempt(object, 1);
    cu::fail(cu::give_to_graph.name, status);
  }
  return is_alive;
}

}  // namespace

void announce_capture(int change) {
  announced_captures += change;
  while (change > 0 && fences && !cu::is_forked_child()) std::this_thread::yield();
}

CaptureFence::CaptureFence() {
  ++fences;
  holds_ = !announced_captures;
  if (!holds_) --fences;
}

CaptureFence::~CaptureFence() {
  if (holds_) --fences;
}

std::shared_ptr<DeviceMark> DeviceMark::record() {
  auto mark = std::make_shared<DeviceMark>();
  cu::Handle context = nullptr;
  cu::current_context(&context);
  const cu::Status status = cu::record_context.attempt(context, mark->event_);
  if (status == cu::kNotFound || status == cu::kNotSupported) return nullptr;
  if (status) cu::fail(cu::record_context.name, status);
  return mark;
}

StreamQueues::StreamQueues(Gpu* gpu, bool host_can_reach, Settle settle)
    : gpu_(gpu),
      host_can_reach_(host_can_reach),
      settle_(std::move(settle)),
      last_(gpu ? nullptr : &settled_) {}

StreamQueues::~StreamQueues() {
  if (event_) cu::destroy_event.attempt(event_);
}

StreamIdentity StreamQueues::identify_slowly(cu::Stream handle) const {
  const Gpu::Scope scope(gpu_->is_current() ? nullptr : gpu_);
  StreamIdentity identity{handle, handle == cu::kPerThreadStream ? per_thread_stream_id() : 0};
  int state = 0;
  uint64_t id = 0;
  cu::capture_info(handle, &state, &id, nullptr, nullptr, nullptr);
  if (state) {
    // A capturing stream does not tell its id, but its handle is unique within the capture.
    identity.capture = state == cu::kCaptureActive ? id + 1 : UINT64_MAX;
    if (!identity.stream) identity.stream = handle;
  } else if (!identity.stream) {
    cu::stream_id(handle, &id);
    identity.stream = id + 1;
  }
  return identity;
}

Queue* StreamQueues::look_up(const StreamIdentity& identity) noexcept {
  const auto found = queues_.find(identity.key());
  return found == queues_.end() ? nullptr : last_ = &found->second;
}

Queue& StreamQueues::open(const StreamIdentity& identity, StreamAnchor anchor) {
  Queue* queue = find(identity);
  if (!queue) {
    settle_idle(nullptr);
    drop_unused(nullptr);
    Queue fresh;
    fresh.identity = identity;
    if (fresh.is_capture()) {
      fresh.graph_is_alive = watch_graph(identity.handle);
      fresh.may_be_capturing = !anchor && !announced_captures && identity.handle != cu::kPerThreadStream;
    }
    // So that dropping a queue needs no memory.
    spare_indices_.reserve(2 * (queues_.size() + 1));
    fresh.index = spare_indices_.empty() ? queues_.size() + 1 : spare_indices_.back();
    queue = &queues_.emplace(identity.key(), std::move(fresh)).first->second;
    if (!spare_indices_.empty()) spare_indices_.pop_back();
  }
  if (anchor && identity.handle > cu::kPerThreadStream) queue->anchor = std::move(anchor);
  return *queue;
}

bool StreamQueues::is_usable(const Queue& queue) const noexcept {
  int state = 0;
  return !queue.is_capture() && is_in_reach(queue) &&
         cu::is_capturing.attempt(queue.identity.handle, &state) == cu::kSuccess && !state;
}

bool StreamQueues::is_still_capturing(const Queue& queue) const noexcept {
  int state = 0;
  uint64_t id = 0;
  return queue.is_capture() && is_in_reach(queue) &&
         cu::capture_info.attempt(queue.identity.handle, &state, &id, nullptr, nullptr, nullptr) ==
             cu::kSuccess &&
         state == cu::kCaptureActive && id + 1 == queue.identity.capture;
}

void StreamQueues::settle_idle(const Queue* user) {
  for (auto& [key, queue] : queues_) {
    if (&queue == user || !queue.cached) continue;
    cu::Status status = cu::kNotReady;
    try_on_stream(queue, [&](cu::Stream stream) { status = cu::query_stream.attempt(stream); });
    if (status == cu::kSuccess) {
      settle_(queue);
    } else if (status != cu::kNotReady) {
      cu::fail(cu::query_stream.name, status);
    }
  }
}

Queue* StreamQueues::wait_for_lender(const Queue& user, const std::function<bool(const Queue&)>& has_room) {
  // An event would not hold back the host, and cannot lead into a capture.
  if (host_can_reach_ || user.is_capture()) return nullptr;
  for (auto& [key, queue] : queues_) {
    if (&queue == &user || !queue.cached || !has_room(queue)) continue;
    if (!event_) cu::create_event(&event_, cu::kEventDisableTiming);
    if (!try_on_stream(queue, [&](cu::Stream stream) { cu::record_event(event_, stream); })) continue;
    cu::wait_for_event(user.identity.handle, event_, 0);
    return &queue;
  }
  return nullptr;
}

bool StreamQueues::synchronize() {
  if (!gpu_) return true;
  const std::vector<Gpu*> gpus = gpus_in_reach();
  const CaptureFence fence;
  if (!fence || is_anything_capturing(gpus)) return false;
  // Before the wait: a graph that dies during it may have been launched during it too.
  std::vector<Queue*> finished;
  for (auto& [key, queue] : queues_) {
    if (!queue.is_capture() || !*queue.graph_is_alive) finished.push_back(&queue);
  }
  for (Gpu* gpu : gpus) {
    const Gpu::Scope scope(gpu);
    cu::synchronize_context();
  }
  ++synchronizations_;
  for (Queue* queue : finished) settle_(*queue);
  return true;
}

std::shared_ptr<DeviceMark> StreamQueues::mark_device() const {
  const std::vector<Gpu*> gpus = gpus_in_reach();
  const CaptureFence fence;
  return gpus.size() > 1 || !fence || is_anything_capturing(gpus) ? nullptr : DeviceMark::record();
}

std::vector<Gpu*> StreamQueues::gpus_in_reach() const {
  std::vector<Gpu*> all, in_use;
  if (host_can_reach_) {
    for (int ordinal = 0, count = Gpu::count(); ordinal < count; ++ordinal) all.push_back(&Gpu::at(ordinal));
  } else {
    all = gpu_->with_peers();
  }
  for (Gpu* gpu : all) {
    if (gpu == gpu_ || gpu->has_context()) in_use.push_back(gpu);
  }
  return in_use;
}

bool StreamQueues::is_anything_capturing(const std::vector<Gpu*>& gpus) const {
  for (Gpu* gpu : gpus) {
    const Gpu::Scope scope(gpu);
    if (is_capturing(cu::kLegacyStream)) return true;
  }
  for (const auto& [key, queue] : queues_) {
    if (queue.anchor ? is_capturing(queue.identity.handle) : queue.may_be_capturing && *queue.graph_is_alive)
      return true;
  }
  return false;
}

void StreamQueues::drop_unused(const Queue* keep) noexcept {
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    const Queue& queue = entry->second;
    // A capture's queue is how the pool knows of the capture.
    if (queue.live || queue.cached || &queue == keep || (queue.is_capture() && *queue.graph_is_alive)) {
      ++entry;
      continue;
    }
    if (last_ == &queue) last_ = nullptr;
    spare_indices_.push_back(queue.index);
    entry = queues_.erase(entry);
  }
}

}  // namespace gpunb::pooling

#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "driver/gpu.h"

namespace gpunb::pooling {

// Keeps a stream from being destroyed. Without one, a pool touches a stream only in calls that name it.
using StreamAnchor = std::shared_ptr<void>;

// What a stream's handle stands for just now. Handles get reused, and the per-thread stream's is shared.
struct StreamIdentity {
  cu::Stream handle = 0;
  uint64_t stream = 0;   // 0 for the legacy stream, and on the host
  uint64_t capture = 0;  // 0 unless it is capturing a graph

  std::pair<uint64_t, uint64_t> key() const { return {stream, capture}; }
};

// A stream, or one stream's part in a graph capture, as the last user of memory.
struct Queue {
  size_t index = 0;  // small, and reused once the queue has gone
  StreamIdentity identity;
  StreamAnchor anchor;
  // A capture's memory stays with its queue while this is true.
  std::shared_ptr<std::atomic<bool>> graph_is_alive;
  // A capture that nobody announced, and whose end cannot be asked about.
  bool may_be_capturing = false;
  size_t live = 0;    // blocks in use
  size_t cached = 0;  // free pieces that the allocator keeps for this queue

  bool is_capture() const { return identity.capture; }
  bool is_settled() const { return index == 0; }
};

// While more calls have passed +1 than -1, no pool synchronises a device. Pools find most captures by
// themselves, but not one on a non-blocking stream that they have never served. Passing +1 waits for the
// pools that are synchronising already.
void announce_capture(int change);

// While it lasts, no announced capture can begin. False if one has begun.
class CaptureFence {
 public:
  CaptureFence();
  CaptureFence(const CaptureFence&) = delete;
  ~CaptureFence();

  explicit operator bool() const { return holds_; }

 private:
  bool holds_;
};

// A point behind all the work that the current device had been given, on any stream.
class DeviceMark {
 public:
  // Null if the driver is too old. It would break a graph capture.
  static std::shared_ptr<DeviceMark> record();

  DeviceMark() { cu::create_event(&event_, cu::kEventDisableTiming); }
  DeviceMark(const DeviceMark&) = delete;
  ~DeviceMark() { cu::destroy_event.attempt(event_); }

  void wait() const { cu::synchronize_event(event_); }

 private:
  cu::Handle event_ = nullptr;
};

// The queues of one pool, and all that it knows about the order of work on them.
// Apart from identify(), it needs the pool's lock, and the pool's device current.
class StreamQueues {
 public:
  // Told that a queue's work has finished, so that its free memory is anyone's.
  using Settle = std::function<void(Queue&)>;

  // `gpu` is null on the host, where every request is on the settled queue.
  StreamQueues(Gpu* gpu, bool host_can_reach, Settle settle);
  ~StreamQueues();

  // Free memory that no queued work can touch is kept on this queue.
  Queue& settled() { return settled_; }
  bool has_device() const { return gpu_; }

  StreamIdentity identify(cu::Stream handle) const {
    return gpu_ && handle > cu::kLegacyStream ? identify_slowly(handle) : StreamIdentity{};
  }
  Queue* find(const StreamIdentity& identity) noexcept {
    return last_ && last_->identity.key() == identity.key() ? last_ : look_up(identity);
  }
  Queue& open(const StreamIdentity& identity, StreamAnchor anchor);

  // Calls `use` if this thread can queue work on the queue's stream now, and not into a capture.
  template <class Use>
  bool try_on_stream(const Queue& queue, Use use) const {
    const CaptureFence fence;
    if (!fence || !is_usable(queue)) return false;
    use(queue.identity.handle);
    return true;
  }
  // Whether this thread can queue work into the queue's own capture.
  bool is_still_capturing(const Queue& queue) const noexcept;

  // Settles the queues, other than `user`, whose streams have run dry. Waits for nothing.
  void settle_idle(const Queue* user);
  // Finds another queue that `has_room`, and makes `user`'s stream wait for its work so far. Null if none.
  Queue* wait_for_lender(const Queue& user, const std::function<bool(const Queue&)>& has_room);
  // Waits for every device that can reach the memory, then settles all queues but those of living graphs.
  // False, with nothing done, during a capture, which it would break.
  bool synchronize();
  // For waiting later in place of now. Null during a capture, and if a peer can reach the memory.
  std::shared_ptr<DeviceMark> mark_device() const;
  // Lets go of the streams that have no memory here.
  void drop_unused(const Queue* keep) noexcept;

  uint64_t synchronizations() const { return synchronizations_; }

 private:
  StreamIdentity identify_slowly(cu::Stream handle) const;
  bool is_usable(const Queue& queue) const noexcept;
  Queue* look_up(const StreamIdentity& identity) noexcept;
  bool is_anything_capturing(const std::vector<Gpu*>& gpus) const;
  std::vector<Gpu*> gpus_in_reach() const;

  Gpu* const gpu_;
  const bool host_can_reach_;
  const Settle settle_;
  Queue settled_;
  std::map<std::pair<uint64_t, uint64_t>, Queue> queues_;
  std::vector<size_t> spare_indices_;
  Queue* last_;
  cu::Handle event_ = nullptr;
  std::atomic<uint64_t> synchronizations_{0};
};

}  // namespace gpunb::pooling

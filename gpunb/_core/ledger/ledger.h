#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "ledger/block_table.h"
#include "ledger/history.h"
#include "ledger/scope.h"

namespace gpunb {

struct PoolUsage {
  Bytes used, cached;
  BoundedBytes peak;
};

struct LineUsage {
  SiteId site;
  Bytes allocated, at_peak, held;
};

struct ScopeUsage {
  Bytes start, end;
  BoundedBytes peak;
  std::vector<LineUsage> lines;
};

// A pool that has no events, read now. Its highest use since the last reading lies between the two highs.
struct PoolReading {
  PoolId pool;
  Bytes used, held, least_high, most_high;
  Bytes low = 0;  // its use was never below this
};

// A request that ran out of memory, and its device just then.
struct Refusal {
  Nanos time;
  DeviceId device;
  std::optional<PoolId> pool;
  std::optional<Bytes> requested;
  Origin origin;
  Phase phase;
  std::vector<std::pair<PoolId, PoolUsage>> pools;
};

struct TracedEvent {
  uintptr_t key;
  Bytes size;  // negative for a free
  uintptr_t module;
  SiteId site;
  PoolId pool;
  Phase phase;
};

// One recording: the live blocks, the bytes by pool and by line, the open scopes and the history.
// It knows nothing of Python, and does no locking: see active.h.
class Ledger {
 public:
  static constexpr Nanos kBucketLength = 20'000'000;
  static constexpr size_t kMaxBuckets = 4096;
  static constexpr size_t kMaxLineLevels = 2048;
  static constexpr size_t kMaxLevelLines = 32;
  static constexpr Nanos kSnapshotInterval = 20'000'000;
  static constexpr size_t kMaxSnapshots = 512;
  static constexpr size_t kMaxSnapshotLines = 256;
  static constexpr size_t kMaxRefusals = 100;
  static constexpr size_t kMaxRefusalsWithBlocks = 4;
  static constexpr size_t kMaxBlocksListed = 100'000;
  static constexpr size_t kMaxTracedEvents = 2'000'000;

  // `used` is what the pool held already. Open scopes take it to have been there all along.
  // A pool that `is_unannounced` was added by a tap, and Python has yet to hear of it.
  PoolId add_pool(const std::string& device, Bytes used, Bytes held, bool is_unannounced);
  DeviceId add_device(const std::string& name);
  size_t pool_count() const { return pools_.size(); }
  std::vector<std::string> device_names() const;
  std::optional<std::string> unannounced_device(PoolId pool) const;

  // Does nothing if the key is live. True if the pool now uses more than it was known to hold.
  bool allocate(PoolId pool, uintptr_t key, Bytes size, Origin origin, Work work = {});
  std::optional<Block> release(uintptr_t key);
  // A block that the ledger never saw, but that the pool's own counter included.
  void release_untracked(PoolId pool, Bytes size);
  // A block from before recording, of a pool with no counter. Scopes and peaks take it to have been
  // there all along.
  void release_older(PoolId pool, Bytes size);
  Bytes older_bytes_freed() const { return older_bytes_freed_; }
  // Turns peaks into lower bounds. `missed` is negative for bytes that may have gone unseen.
  void note_unseen(PoolId pool, Bytes missed = 0);

  void add_flag(uintptr_t key, Work::Flag flag) { blocks_.add_flag(key, flag); }
  void begin_backward() { is_in_backward_ = true; }
  void end_backward(bool has_finished);

  // The limit is on the blocks of all the device's pools together.
  void set_limit(DeviceId device, std::optional<Bytes> limit) { devices_.at(device).limit = limit; }
  // False if a block of that size would pass the limit. Otherwise it counts until `end_set_aside`.
  bool set_aside(PoolId pool, Bytes size);
  void end_set_aside(PoolId pool, Bytes size);

  void note_failure(PoolId pool, Bytes requested, Origin origin, Work work);
  // Gives the refusal's number. They count from 0.
  uint64_t note_refusal(Refusal refusal);
  // Those that are still kept, from number `first` on, and the number of the next.
  std::pair<std::vector<Refusal>, uint64_t> refusals_since(uint64_t first) const;

  // These give the largest kMaxBlocksListed blocks.
  BlocksAtMoment live_blocks(DeviceId device) const;
  BlocksAtMoment blocks_at_refusal(uint64_t number) const;
  BlocksAtMoment blocks_at_peak(uint64_t scope, DeviceId device) const;  // PyTorch's alone

  // Traces may nest. `begin_trace` gives the position that `end_trace` takes.
  size_t begin_trace();
  bool is_tracing() const { return open_traces_; }
  // Gives the allocation just traced the size that was asked for, if that is known.
  void trace_request(uintptr_t key, Bytes request);
  // The events, and whether they are all.
  std::pair<std::vector<TracedEvent>, bool> end_trace(size_t position);

  void set_held(PoolId pool, Bytes held);
  // Books any difference from the pool's own counter as untracked.
  void reconcile(PoolId pool, Bytes used);
  // Takes the readings of all the device's pools that have no events.
  void settle(DeviceId device, const std::vector<PoolReading>& readings);
  void mark_scopes_incomplete();

  uint64_t open_scope();
  std::vector<ScopeUsage> read_scope(uint64_t id, bool with_lines = true) const;  // by device
  void close_scope(uint64_t id);
  void set_cell(uint32_t cell) { cell_ = cell; }

  // Frees the table of live blocks. The figures and the history stay.
  void finish();

  PoolUsage usage(PoolId pool) const;
  Bytes untracked(PoolId pool) const { return pools_.at(pool).untracked; }
  BoundedBytes device_peak(DeviceId device) const { return devices_.at(device).peak.read(); }
  const BlockTable& blocks() const { return blocks_; }
  // What the largest lines held at the end of each bucket, from the one that was the newest at `time` on.
  // A snapshot's `end` is its bucket's start.
  std::vector<LineSnapshot> line_levels_since(DeviceId device, Nanos time) const;
  std::vector<Bucket> buckets_since(DeviceId device, Nanos time) const;
  bool has_merged_buckets(DeviceId device) const { return devices_.at(device).buckets.has_merged(); }
  // The least that each line held during each stretch: what survived, without the temporaries.
  std::vector<LineSnapshot> snapshots(DeviceId device) const {
    return devices_.at(device).snapshots.entries();
  }
  // Rises with every change of a figure.
  uint64_t version() const { return version_; }
  // Each thread that has allocated on a card.
  std::vector<uint32_t> threads_on_cards() const { return {card_threads_.begin(), card_threads_.end()}; }

 private:
  struct Pool {
    DeviceId device;
    Bytes used = 0, held = 0;
    Bytes low = 0, high = 0;  // within the open bucket
    Bytes untracked = 0;      // the part of `used` that is in no known block
    Peak peak;
    bool is_unannounced = false;
    uint32_t last_thread = 0;

    Bytes cached() const { return std::max<Bytes>(held - used, 0); }
  };

  struct Line {
    Bytes held = 0;
    Bytes low = 0;  // since the last snapshot
  };

  struct Device {
    Bytes used = 0;
    Bytes in_blocks = 0;       // the part of `used` that events account for
    Bytes high = 0;            // within the open bucket
    Bytes unsettled_high = 0;  // since the last `settle`
    bool had_events = false;   // likewise
    Nanos bucket_start = 0;    // 0 while no bucket is open
    Peak peak;
    std::vector<Line> lines;  // by site
    std::vector<PoolId> pools;
    Nanos last_snapshot = 0;
    History<LineSnapshot, kMaxLineLevels> line_levels;
    History<Bucket, kMaxBuckets> buckets;
    History<LineSnapshot, kMaxSnapshots> snapshots;
    std::string name;
    std::optional<Bytes> limit;
    Bytes set_aside = 0;
  };

  void trace(const Block& block, Bytes change);
  void allow_for_missed(Pool& pool, Bytes missed);
  void note_thread(Pool& pool, uint32_t thread);
  void change_line(DeviceId device, SiteId site, Bytes change);
  // `site` is the line that has already taken the change, if any.
  void change_pool(Pool& pool, Bytes change, Bytes held, SiteId site = 0);
  void open_bucket(Device& device);
  // `later` is a change that a line has taken, and that belongs to the next bucket.
  void close_bucket(Device& device, LineBytes later = {});
  static LineSnapshot current_line_levels(const Device& device, LineBytes later = {});
  void close_buckets();
  Bucket current_bucket(const Device& device) const;
  void take_snapshot(Device& device, Nanos time);
  size_t scope_index(uint64_t id) const;

  std::vector<Pool> pools_;
  std::vector<Device> devices_;
  std::vector<Scope> scopes_;
  std::unordered_set<uint32_t> card_threads_;
  uint64_t version_ = 0;
  Bytes older_bytes_freed_ = 0;
  uint32_t cell_ = 0;
  uint64_t scopes_opened_ = 0;
  Moment moment_;
  uint32_t forward_passes_ = 0;
  bool is_in_backward_ = false;
  int open_traces_ = 0;
  BlockTable blocks_;
  std::vector<TracedEvent> traced_;
  uint64_t refusals_noted_ = 0;
  std::deque<Refusal> refusals_;
  std::deque<BlocksAtMoment> refusals_blocks_;  // of the latest ones
};

}  // namespace gpunb

#include "ledger/ledger.h"

#include <algorithm>
#include <stdexcept>

namespace gpunb {

DeviceId Ledger::add_device(const std::string& name) {
  for (DeviceId id = 0; id < devices_.size(); ++id) {
    if (devices_[id].name == name) return id;
  }
  devices_.emplace_back().name = name;
  for (Scope& scope : scopes_) scope.devices.resize(devices_.size());
  return devices_.size() - 1;
}

std::vector<std::string> Ledger::device_names() const {
  std::vector<std::string> names;
  for (const Device& device : devices_) names.push_back(device.name);
  return names;
}

std::optional<std::string> Ledger::unannounced_device(PoolId id) const {
  if (id >= pools_.size() || !pools_[id].is_unannounced) return std::nullopt;
  return devices_[pools_[id].device].name;
}

PoolId Ledger::add_pool(const std::string& device_name, Bytes used, Bytes held, bool is_unannounced) {
  const DeviceId device_id = add_device(device_name);
  for (Scope& scope : scopes_) {
    scope.devices[device_id].start += used;
    scope.devices[device_id].peak.shift(used);
  }
  Device& device = devices_[device_id];
  close_bucket(device);
  pools_.push_back({device_id, 0, 0, 0, 0, used, Peak(), is_unannounced});
  device.pools.push_back(pools_.size() - 1);
  // It changes the baseline, and is no event.
  const bool had_events = device.had_events;
  device.unsettled_high += used;
  change_pool(pools_.back(), used, held);
  device.had_events = had_events;
  return device.pools.back();
}

bool Ledger::allocate(PoolId pool_id, uintptr_t key, Bytes size, Origin origin, Work work) {
  forward_passes_ += work.begins_forward_pass;
  const Block block{
      key, size, origin, cell_, pool_id, work.phase, work.flags, moment_.serial + 1, forward_passes_};
  if (pool_id >= pools_.size() || !key || !blocks_.insert(block)) return false;
  ++moment_.serial;
  Pool& pool = pools_[pool_id];
  if (origin.thread != pool.last_thread) note_thread(pool, origin.thread);
  change_line(pool.device, origin.site, size);
  change_pool(pool, size, pool.held, origin.site);
  if (open_traces_) trace(block, size);
  return pool.used > pool.held;
}

std::optional<Block> Ledger::release(uintptr_t key) {
  std::optional<Block> block = blocks_.remove(key);
  if (!block) return block;
  Pool& pool = pools_[block->pool];
  change_line(pool.device, block->origin.site, -block->size);
  change_pool(pool, -block->size, pool.held, block->origin.site);
  if (open_traces_) trace(*block, -block->size);
  if (block->phase == Phase::kNone) return block;
  for (Scope& scope : scopes_) {
    DeviceScope& seen = scope.devices[pool.device];
    if (block->serial <= seen.peak_moment.serial)
      seen.freed_since_peak.push_back({*block, is_in_backward_ ? Fate::kFreedInBackward : Fate::kFreed});
  }
  return block;
}

void Ledger::end_backward(bool has_finished) {
  is_in_backward_ = false;
  if (has_finished) moment_.last_backward = moment_.serial;
}

bool Ledger::set_aside(PoolId pool_id, Bytes size) {
  if (pool_id >= pools_.size()) return true;
  Device& device = devices_[pools_[pool_id].device];
  if (device.limit && device.in_blocks + device.set_aside + size > *device.limit) return false;
  device.set_aside += size;
  return true;
}

// The request may have begun under an earlier ledger.
void Ledger::end_set_aside(PoolId pool_id, Bytes size) {
  if (pool_id >= pools_.size()) return;
  Bytes& set_aside = devices_[pools_[pool_id].device].set_aside;
  set_aside -= std::min(set_aside, size);
}

void Ledger::release_untracked(PoolId pool_id, Bytes size) {
  if (pool_id >= pools_.size()) return;
  Pool& pool = pools_[pool_id];
  if (size <= pool.untracked) {
    pool.untracked -= size;
    change_pool(pool, -size, pool.held);
    return;
  }
  // It came and went behind the ledger's back, so a peak may have too.
  allow_for_missed(pool, 0);
}

void Ledger::release_older(PoolId pool_id, Bytes size) {
  if (pool_id >= pools_.size()) return;
  const DeviceId device = pools_[pool_id].device;
  for (Scope& scope : scopes_) {
    scope.devices[device].start += size;
    scope.devices[device].peak.shift(size);
  }
  pools_[pool_id].peak.shift(size);
  devices_[device].peak.shift(size);
  older_bytes_freed_ += size;
  ++version_;
}

void Ledger::note_unseen(PoolId pool_id, Bytes missed) {
  if (pool_id < pools_.size()) allow_for_missed(pools_[pool_id], missed);
}

void Ledger::set_held(PoolId pool_id, Bytes held) {
  if (pool_id < pools_.size() && pools_[pool_id].held != held) change_pool(pools_[pool_id], 0, held);
}

void Ledger::reconcile(PoolId pool_id, Bytes used) {
  if (pool_id >= pools_.size()) return;
  Pool& pool = pools_[pool_id];
  const Bytes missed = used - pool.used;
  if (!missed) return;
  allow_for_missed(pool, missed);
  pool.untracked += missed;
  change_pool(pool, missed, pool.held);
}

// Events since the last call saw these pools as they were then. If only one thing has moved since, the
// joint peak is known; otherwise the highs may not have coincided, and their sum is an upper bound.
void Ledger::settle(DeviceId device_id, const std::vector<PoolReading>& readings) {
  Device& device = devices_.at(device_id);
  PeakRange joint{0, device.unsettled_high, device.unsettled_high};
  Bytes stale = 0, doubtful = 0, used = device.used, highest_alone = 0;
  size_t moved = 0;
  for (const PoolReading& reading : readings) {
    const Pool& pool = pools_.at(reading.pool);
    if (reading.used == pool.used && reading.most_high <= pool.used) continue;
    ++moved;
    stale += pool.used;
    doubtful += std::max<Bytes>(pool.used - reading.low, 0);
    used += reading.used - pool.used;
    highest_alone = std::max(highest_alone, reading.least_high);
    joint.likely += reading.least_high - pool.used;
    joint.possible += std::min(reading.most_high, Peak::kUnknown) - pool.used;
  }
  const Bytes unmoved = device.had_events ? 0 : device.used - stale;
  joint.certain = std::max({used, unmoved + highest_alone, device.unsettled_high - doubtful});

  // Falls first, so that no state that never was counts as a peak.
  for (const bool rises : {false, true}) {
    for (const PoolReading& reading : readings) {
      Pool& pool = pools_[reading.pool];
      const bool is_news =
          reading.used != pool.used || reading.held != pool.held || reading.least_high > pool.used;
      if (!is_news || (reading.used > pool.used) != rises) continue;
      change_pool(pool, reading.used - pool.used, reading.held);
      pool.high = std::max(pool.high, reading.least_high);
    }
  }
  for (const PoolReading& reading : readings) {
    pools_[reading.pool].peak.settle({reading.least_high, reading.least_high, reading.most_high});
  }
  const auto settle_peak = [&](Peak& peak) { moved ? peak.settle(joint) : peak.settle(); };
  settle_peak(device.peak);
  for (Scope& scope : scopes_) settle_peak(scope.devices[device_id].peak);
  if (moved)
    device.high = std::max(device.high, joint.possible > joint.likely ? joint.certain : joint.likely);
  device.unsettled_high = device.used;
  device.had_events = false;
}

void Ledger::allow_for_missed(Pool& pool, Bytes missed) {
  pool.peak.allow_for(missed, 0);
  devices_[pool.device].peak.allow_for(missed, 0);
  for (Scope& scope : scopes_) {
    DeviceScope& seen = scope.devices[pool.device];
    seen.peak.allow_for(missed, seen.start);
  }
}

[[gnu::noinline]] void Ledger::note_thread(Pool& pool, uint32_t thread) {
  pool.last_thread = thread;
  if (devices_[pool.device].name != "host") card_threads_.insert(thread);
}

void Ledger::change_line(DeviceId device_id, SiteId site, Bytes change) {
  std::vector<Line>& lines = devices_[device_id].lines;
  if (site >= lines.size()) lines.resize(site + 1);
  Line& line = lines[site];
  for (Scope& scope : scopes_) scope.devices[device_id].before_line_changes(site, line.held, change);
  devices_[device_id].in_blocks += change;
  line.held += change;
  line.low = std::min(line.low, line.held);
}

void Ledger::change_pool(Pool& pool, Bytes change, Bytes held, SiteId site) {
  Device& device = devices_[pool.device];
  const bool needs_bucket = coarse_now() >= device.bucket_start + kBucketLength;
  if (needs_bucket) close_bucket(device, {site, change});
  ++version_;
  pool.used += change;
  pool.held = held;
  device.used += change;
  if (needs_bucket) open_bucket(device);
  pool.low = std::min(pool.low, pool.used);
  pool.high = std::max(pool.high, pool.used);
  pool.peak.bytes = std::max(pool.peak.bytes, pool.used);
  device.high = std::max(device.high, device.used);
  device.peak.bytes = std::max(device.peak.bytes, device.used);
  device.unsettled_high = std::max(device.unsettled_high, device.used);
  device.had_events |= change != 0;
  if (change <= 0) return;
  for (Scope& scope : scopes_) scope.devices[pool.device].observe(device.used, moment_);
}

[[gnu::noinline]] void Ledger::open_bucket(Device& device) {
  device.bucket_start = now();
  device.high = device.used;
  for (PoolId id : device.pools) pools_[id].low = pools_[id].high = pools_[id].used;
  if (device.bucket_start >= device.last_snapshot + kSnapshotInterval)
    take_snapshot(device, device.bucket_start);
}

[[gnu::noinline]] void Ledger::close_bucket(Device& device, LineBytes later) {
  if (!device.bucket_start) return;
  device.buckets.push(current_bucket(device));
  device.line_levels.push(current_line_levels(device, later));
  device.bucket_start = 0;
}

// At a scope's edges, so that a spike is drawn within the cell that caused it.
void Ledger::close_buckets() {
  for (Device& device : devices_) close_bucket(device);
}

Bucket Ledger::current_bucket(const Device& device) const {
  Bucket bucket{device.bucket_start, std::min(now(), device.bucket_start + kBucketLength), device.high, {}};
  bucket.pools.reserve(device.pools.size());
  for (PoolId id : device.pools) {
    const Pool& pool = pools_[id];
    bucket.pools.push_back({pool.low, pool.high, pool.used, pool.cached()});
  }
  return bucket;
}

LineSnapshot Ledger::current_line_levels(const Device& device, LineBytes later) {
  std::vector<LineBytes> lines;
  for (SiteId site = 1; site < device.lines.size(); ++site) {  // site 0 is no line
    const Bytes held = device.lines[site].held - (site == later.site ? later.bytes : 0);
    if (held > 0) lines.push_back({site, held});
  }
  return {device.bucket_start, device.bucket_start, largest(std::move(lines), kMaxLevelLines)};
}

std::vector<LineSnapshot> Ledger::line_levels_since(DeviceId device_id, Nanos time) const {
  const Device& device = devices_.at(device_id);
  const std::vector<LineSnapshot>& closed = device.line_levels.entries();
  auto first = std::partition_point(closed.begin(), closed.end(), [&](auto& s) { return s.end <= time; });
  if (first != closed.begin() && !(device.bucket_start && device.bucket_start <= time)) --first;
  std::vector<LineSnapshot> result(first, closed.end());
  if (device.bucket_start) result.push_back(current_line_levels(device));
  return result;
}

void Ledger::take_snapshot(Device& device, Nanos time) {
  std::vector<LineBytes> lines;
  for (SiteId site = 0; site < device.lines.size(); ++site) {
    Line& line = device.lines[site];
    if (line.low > 0) lines.push_back({site, line.low});
    line.low = line.held;
  }
  device.snapshots.push({device.last_snapshot ? device.last_snapshot : time, time,
                         largest(std::move(lines), kMaxSnapshotLines)});
  device.last_snapshot = time;
}

uint64_t Ledger::open_scope() {
  close_buckets();
  Scope scope{++scopes_opened_, true, {}};
  for (const Device& device : devices_) scope.devices.emplace_back(device.used, moment_);
  scopes_.push_back(std::move(scope));
  return scopes_opened_;
}

std::vector<ScopeUsage> Ledger::read_scope(uint64_t id, bool with_lines) const {
  const Scope& scope = scopes_[scope_index(id)];
  std::vector<ScopeUsage> result;
  for (DeviceId device_id = 0; device_id < devices_.size(); ++device_id) {
    const Device& device = devices_[device_id];
    const DeviceScope& seen = scope.devices[device_id];
    ScopeUsage usage{seen.start, device.used, seen.peak.read(scope.complete), {}};
    for (SiteId site = 0; with_lines && site < device.lines.size(); ++site) {
      const Bytes held = device.lines[site].held;
      const LineUsage line{site, seen.allocated(site), seen.at_peak(site, held), held};
      if (line.allocated || line.at_peak) usage.lines.push_back(line);
    }
    result.push_back(std::move(usage));
  }
  return result;
}

void Ledger::close_scope(uint64_t id) {
  scopes_.erase(scopes_.begin() + scope_index(id));
  close_buckets();
}

size_t Ledger::scope_index(uint64_t id) const {
  for (size_t index = 0; index < scopes_.size(); ++index) {
    if (scopes_[index].id == id) return index;
  }
  throw std::out_of_range("no such scope is open");
}

void Ledger::mark_scopes_incomplete() {
  for (Scope& scope : scopes_) scope.complete = false;
}

void Ledger::finish() {
  close_buckets();
  mark_scopes_incomplete();
  blocks_ = {};
  refusals_blocks_.clear();
  for (Scope& scope : scopes_) {
    for (DeviceScope& seen : scope.devices) seen.freed_since_peak = std::vector<SeenBlock>();
  }
}

PoolUsage Ledger::usage(PoolId pool_id) const {
  const Pool& pool = pools_.at(pool_id);
  return {pool.used, pool.cached(), pool.peak.read()};
}

std::vector<Bucket> Ledger::buckets_since(DeviceId device_id, Nanos time) const {
  const Device& device = devices_.at(device_id);
  const std::vector<Bucket>& closed = device.buckets.entries();
  auto first =
      std::partition_point(closed.begin(), closed.end(), [&](const Bucket& b) { return b.start <= time; });
  // The bucket that was the newest at `time` may have changed since.
  const bool open_one_was_newest = device.bucket_start && device.bucket_start <= time;
  if (first != closed.begin() && !open_one_was_newest) --first;
  std::vector<Bucket> result(first, closed.end());
  if (device.bucket_start) result.push_back(current_bucket(device));
  return result;
}

}  // namespace gpunb

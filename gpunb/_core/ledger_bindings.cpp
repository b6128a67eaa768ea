// The ledger and the table of sites, as Python sees them; native.pyi says what each call gives.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "bindings.h"
#include "ledger/active.h"
#include "taps/caller.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

// Python objects are made from the result only once the lock is released.
template <class Read>
auto locked(Read read) {
  std::lock_guard lock(ledger_lock);
  return read();
}

template <class Result, class... Args>
auto with_lock(Result (Ledger::*method)(Args...)) {
  return [method](Ledger& ledger, Args... args) { return locked([&] { return (ledger.*method)(args...); }); };
}

template <class Result, class... Args>
auto with_lock(Result (Ledger::*method)(Args...) const) {
  return [method](const Ledger& ledger, Args... args) {
    return locked([&] { return (ledger.*method)(args...); });
  };
}

const char* name(Bound bound) {
  return bound == Bound::kExact ? "exact" : bound == Bound::kLower ? "lower" : "upper";
}

void settle(Ledger& ledger, DeviceId device,
            const std::vector<std::tuple<PoolId, Bytes, Bytes, Bytes, Bytes, Bytes>>& rows) {
  std::vector<PoolReading> readings;
  for (const auto& [pool, used, held, least, most, low] : rows)
    readings.push_back({pool, used, held, least, most, low});
  locked([&] { ledger.settle(device, readings); });
}

double seconds(Nanos time) { return time / 1e9; }

template <class Items, class Convert>
nb::list to_list(const Items& items, Convert convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

// The user's line that a site lies under. The GIL guards the table.
SiteId users_site(SiteId site) {
  static std::vector<SiteId> known;
  while (known.size() <= site) {
    SiteId top = known.size();
    while (const SiteId parent = sites::describe(top).parent) top = parent;
    known.push_back(top);
  }
  return known[site];
}

// A notebook has thousands of lines that hold something, and each cell would pay for them in Python.
nb::bytes pack_largest_lines(const Ledger& ledger, uint64_t scope, size_t most) {
  struct Row {
    uint32_t device, site;
    Bytes allocated, at_peak, held;
    Bytes weight() const { return std::max(allocated, at_peak); }
  };
  std::vector<Row> rows;
  uint32_t device = 0;
  for (const ScopeUsage& usage : locked([&] { return ledger.read_scope(scope); })) {
    std::vector<Row> by_site;
    for (const LineUsage& line : usage.lines) {
      const SiteId site = users_site(line.site);
      if (site >= by_site.size()) by_site.resize(std::max(site, usage.lines.back().site) + 1);
      Row& row = by_site[site];
      row = {device, site, row.allocated + line.allocated, row.at_peak + line.at_peak, row.held + line.held};
    }
    std::copy_if(by_site.begin(), by_site.end(), std::back_inserter(rows), std::mem_fn(&Row::weight));
    ++device;
  }
  most = std::min(most, rows.size());
  const auto is_larger = [](const Row& a, const Row& b) { return a.weight() > b.weight(); };
  std::nth_element(rows.begin(), rows.begin() + most, rows.end(), is_larger);
  return nb::bytes(rows.data(), most * sizeof(Row));
}

nb::list read_scope(const Ledger& ledger, uint64_t scope, bool with_lines) {
  return to_list(locked([&] { return ledger.read_scope(scope, with_lines); }), [](const ScopeUsage& usage) {
    const auto row = [](auto l) { return nb::make_tuple(l.site, l.allocated, l.at_peak, l.held); };
    const nb::list lines = to_list(usage.lines, row);
    return nb::make_tuple(usage.start, usage.end, usage.peak.bytes, name(usage.peak.bound), lines);
  });
}

nb::list buckets_since(const Ledger& ledger, DeviceId device, double time) {
  return to_list(
      locked([&] { return ledger.buckets_since(device, std::llround(time * 1e9)); }), [](const Bucket& b) {
        auto pools = to_list(b.pools, [](auto p) { return nb::make_tuple(p.low, p.high, p.last, p.cached); });
        return nb::make_tuple(seconds(b.start), seconds(b.end), b.high, pools);
      });
}

nb::tuple line_snapshot(const LineSnapshot& snapshot) {
  auto lines = to_list(snapshot.lines, [](auto line) { return nb::make_tuple(line.site, line.bytes); });
  return nb::make_tuple(seconds(snapshot.end), lines);
}

nb::list snapshots(const Ledger& ledger, DeviceId device) {
  return to_list(locked([&] { return ledger.snapshots(device); }), line_snapshot);
}

nb::list line_levels_since(const Ledger& ledger, DeviceId device, double time) {
  return to_list(locked([&] { return ledger.line_levels_since(device, std::llround(time * 1e9)); }),
                 line_snapshot);
}

nb::tuple block_row(const Block& b, Fate fate = Fate::kAlive) {
  const bool is_torchs = b.phase != Phase::kNone;
  return nb::make_tuple(b.pool, b.size, b.origin.site, b.cell, b.origin.thread,
                        is_torchs ? 0 : b.origin.stream, b.key, uint64_t{b.serial},
                        is_torchs ? b.origin.module : 0, uint64_t{b.forward_pass}, b.flags, int(b.phase),
                        int(fate));
}

nb::object find_block(const Ledger& ledger, uintptr_t key) {
  const std::optional<Block> block = locked([&] { return ledger.blocks().find(key); });
  return block ? nb::object(block_row(*block)) : nb::none();
}

template <class... Args>
auto listing(BlocksAtMoment (Ledger::*method)(Args...) const) {
  return [method](const Ledger& ledger, Args... args) {
    const BlocksAtMoment seen = locked([&] { return (ledger.*method)(args...); });
    auto rows = to_list(seen.blocks, [](const SeenBlock& each) { return block_row(each.block, each.fate); });
    return nb::make_tuple(seen.moment.last_backward, rows);
  };
}

nb::tuple usage_row(const PoolUsage& usage) {
  return nb::make_tuple(usage.used, usage.cached, usage.peak.bytes, name(usage.peak.bound));
}

uint64_t note_failure(Ledger& ledger, const std::string& device, std::optional<PoolId> pool,
                      std::optional<Bytes> requested, SiteId site) {
  const Origin origin{{0}, site, 0};
  return locked([&] {
    return ledger.note_refusal({0, ledger.add_device(device), pool, requested, origin, Phase::kNone, {}});
  });
}

nb::tuple failures_since(const Ledger& ledger, uint64_t first) {
  const auto [refusals, next] = locked([&] { return ledger.refusals_since(first); });
  auto rows = to_list(refusals, [](const Refusal& r) {
    auto pools = to_list(r.pools, [](const auto& p) { return nb::make_tuple(p.first, usage_row(p.second)); });
    return nb::make_tuple(seconds(r.time), r.device, r.requested, r.origin.site, pools, r.pool, int(r.phase),
                          r.origin.module * (r.phase != Phase::kNone));
  });
  return nb::make_tuple(rows, next);
}

nb::tuple end_trace(Ledger& ledger, size_t position) {
  const auto [events, is_complete] = locked([&] { return ledger.end_trace(position); });
  auto rows = to_list(
      events, [](auto e) { return nb::make_tuple(e.pool, e.key, e.size, e.site, e.module, int(e.phase)); });
  return nb::make_tuple(rows, is_complete);
}

void set_limit(Ledger& ledger, const std::string& device, std::optional<Bytes> limit) {
  locked([&] { ledger.set_limit(ledger.add_device(device), limit); });
  has_host_limit = limit.has_value();
}

nb::list block_totals(const Ledger& ledger) {
  std::map<std::tuple<PoolId, SiteId, uint32_t, uint32_t>, std::pair<Bytes, size_t>> totals;
  locked([&] {
    ledger.blocks().for_each([&](const Block& block) {
      auto& [bytes, count] = totals[{block.pool, block.origin.site, block.cell, block.origin.thread}];
      bytes += block.size;
      ++count;
    });
  });
  return to_list(totals, [](const auto& entry) {
    const auto& [pool, site, cell, thread] = entry.first;
    return nb::make_tuple(pool, site, cell, thread, entry.second.first, entry.second.second);
  });
}

std::vector<std::pair<uintptr_t, Bytes>> large_blocks(const Ledger& ledger, PoolId pool, Bytes least) {
  std::vector<std::pair<uintptr_t, Bytes>> found;
  locked([&] {
    ledger.blocks().for_each([&](const Block& block) {
      if (block.pool == pool && block.size >= least) found.emplace_back(block.key, block.size);
    });
  });
  return found;
}

// Keeps the active ledger alive. Never destroyed, as other threads may allocate while the process exits.
nb::object& active_owner = *new nb::object;

void record_into(nb::handle ledger) {
  Ledger* next = nb::cast<Ledger*>(ledger);
  locked([&] { active_ledger = next; });
  has_host_limit = false;
  active_owner = nb::borrow(ledger);
}

}  // namespace

void bind_ledger(nb::module_& module) {
  nb::class_<Ledger>(module, "LedgerCore")
      .def(nb::init<>())
      .def("add_pool",
           [](Ledger& ledger, const std::string& device, Bytes used, Bytes held) {
             return locked([&] { return ledger.add_pool(device, used, held, false); });
           })
      .def("pool_count", with_lock(&Ledger::pool_count))
      .def("device_names", with_lock(&Ledger::device_names))
      .def("unannounced_device", with_lock(&Ledger::unannounced_device))
      .def("set_limit", set_limit, nb::arg(), nb::arg().none())
      .def("note_failure", note_failure, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("failures_since", failures_since)
      .def("live_blocks", listing(&Ledger::live_blocks))
      .def("blocks_at_failure", listing(&Ledger::blocks_at_refusal))
      .def("blocks_at_peak", listing(&Ledger::blocks_at_peak))
      .def("begin_trace", with_lock(&Ledger::begin_trace))
      .def("end_trace", end_trace)
      .def("allocate",
           [](Ledger& ledger, PoolId pool, uintptr_t key, Bytes size, SiteId site) {
             Origin origin = caller();
             origin.site = site;
             locked([&] { ledger.allocate(pool, key, size, origin); });
           })
      .def("release", [](Ledger& ledger, uintptr_t key) { locked([&] { ledger.release(key); }); })
      .def("set_held", with_lock(&Ledger::set_held))
      .def("reconcile", with_lock(&Ledger::reconcile))
      .def("settle", settle)
      .def("mark_scopes_incomplete", with_lock(&Ledger::mark_scopes_incomplete))
      .def("open_scope", with_lock(&Ledger::open_scope))
      .def("read_scope", read_scope, nb::arg(), nb::arg() = true)
      .def("pack_largest_lines", pack_largest_lines)
      .def("older_bytes_freed", with_lock(&Ledger::older_bytes_freed))
      .def("close_scope", with_lock(&Ledger::close_scope))
      .def("set_cell", with_lock(&Ledger::set_cell))
      .def("finish", with_lock(&Ledger::finish))
      .def("usage", [](const Ledger& ledger,
                       PoolId pool) { return usage_row(locked([&] { return ledger.usage(pool); })); })
      .def("device_peak",
           [](const Ledger& ledger, DeviceId device) {
             const BoundedBytes peak = locked([&] { return ledger.device_peak(device); });
             return nb::make_tuple(peak.bytes, name(peak.bound));
           })
      .def("untracked", with_lock(&Ledger::untracked))
      .def("find_block", find_block)
      .def("block_totals", block_totals)
      .def("threads_on_cards", with_lock(&Ledger::threads_on_cards))
      .def("large_blocks", large_blocks)
      .def("buckets_since", buckets_since)
      .def("has_merged_buckets", with_lock(&Ledger::has_merged_buckets))
      .def("snapshots", snapshots)
      .def("line_levels_since", line_levels_since)
      .def("version", with_lock(&Ledger::version));

  module.def("record_into", record_into, nb::arg().none());
  module.def("is_recording", is_recording);
  module.def("mute_thread", [](bool muted) { return std::exchange(thread_is_muted, muted); });

  nb::module_::import_("atexit").attr("register")(nb::cpp_function(OwnThread::shut_out));
  pthread_atfork(nullptr, nullptr, OwnThread::forget_other_threads);
  module.def("configure_sites", sites::configure);
  module.def("is_users_file", sites::is_users);
  module.def("want_frames", sites::want_frames);
  module.def("current_site", [] { return caller().site; });
  module.def("describe_site", [](SiteId id) {
    const sites::Site site = sites::describe(id);
    return nb::make_tuple(site.parent, site.file, site.line, site.function);
  });
}

}  // namespace gpunb

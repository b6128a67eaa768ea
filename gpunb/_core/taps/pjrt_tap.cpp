// Gives the highest use of JAX's pool between two readings, through the table of its plugin's functions.
//
// The allocator has one peak, so this resets it, and adds what the resets wiped out to every answer that JAX
// gets. That is why the functions stay in the table for good. JAX calls them without the GIL.
#include <nanobind/stl/optional.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "bindings.h"
#include "ledger/active.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

// Positions in the table `PJRT_Api`, which starts with its own size and only ever grows.
enum Entry {
  kDestroyError = 5,
  kMemoryStats = 39,
  kDestroyProgram = 45,
  kDestroyExecutable = 55,
  kProgramOf = 56,
  kDevicesOf = 57,
  kExecute = 60,
  kProgramStats = 101,
  kClearMemoryStats = 140,
};

// Each function takes a structure that starts like this, and returns an error or null.
struct Call {
  size_t size;
  void *extension, *subject;
};
using Function = void* (*)(Call*);

struct Figure {
  Bytes value;
  bool is_set;
};

struct MemoryStats {
  Call call;
  Bytes used;
  Figure peak, allocations, largest_block, untouched_by_resets[7], peak_allocated;
};

struct ProgramStats {
  Call call;
  Bytes code, arguments, outputs, aliases, temporaries, later_figures[16];
};

// A function's temporaries are one block. The allocator leaves it up to twice as large as was asked for, by
// less than this much, according to what happens to be free.
constexpr Bytes kMostPadding = 128 << 20, kLeastTemporaries = 1 << 20;

struct Card {
  Bytes high = 0;  // since the last reading, up to the last reset
  Bytes wiped_peak = 0, wiped_allocations = 0, wiped_largest_block = 0, wiped_peak_allocated = 0;
};

struct Executable {
  Bytes temporaries = 0;  // 0 unless its padding can be told
  void* device = nullptr;
};

struct Tap {
  Function original[kClearMemoryStats + 1];
  std::mutex lock;
  std::unordered_map<void*, Card> cards;
  std::unordered_map<void*, Executable> executables;
}& tap = *new Tap;

thread_local void* last_asked_device = nullptr;

bool succeeds(Entry entry, Call&& call) {
  void* const error = tap.original[entry](&call);
  Call destroy{sizeof(Call), nullptr, error};
  if (error) tap.original[kDestroyError](&destroy);
  return !error;
}

template <class Arguments>
std::optional<Arguments> ask(Entry entry, void* subject) {
  Arguments arguments{};
  arguments.call = {sizeof arguments, nullptr, subject};
  return succeeds(entry, std::move(arguments.call)) ? std::optional(arguments) : std::nullopt;
}

// Moves the allocator's peak into its card's `high`, less the padding of `temporaries`. Needs the lock.
Card* absorb_peak(void* device, Bytes temporaries = 0) {
  const auto stats = ask<MemoryStats>(kMemoryStats, device);
  if (!stats || !succeeds(kClearMemoryStats, {sizeof(Call), nullptr, device})) return nullptr;
  Card& card = tap.cards[device];
  Bytes high = stats->peak.value;
  const Bytes padding = stats->largest_block.value - temporaries;
  // What is still in use was there beside the temporaries, should the largest block have been another's.
  if (0 < padding && padding < std::min(temporaries, kMostPadding))
    high = std::clamp(stats->used + temporaries, high - padding, high);
  card.high = std::max(card.high, high);
  card.wiped_peak = std::max(card.wiped_peak, stats->peak.value);
  card.wiped_allocations += stats->allocations.value;
  card.wiped_largest_block = std::max(card.wiped_largest_block, stats->largest_block.value);
  card.wiped_peak_allocated = std::max(card.wiped_peak_allocated, stats->peak_allocated.value);
  return &card;
}

void* memory_stats(Call* call) {
  const std::lock_guard lock(tap.lock);
  last_asked_device = call->subject;
  if (void* error = tap.original[kMemoryStats](call)) return error;
  const auto found = tap.cards.find(call->subject);
  if (found == tap.cards.end()) return nullptr;
  const Card& card = found->second;
  auto* stats = reinterpret_cast<MemoryStats*>(call);
  stats->peak.value = std::max(stats->peak.value, card.wiped_peak);
  stats->allocations.value += card.wiped_allocations;
  stats->largest_block.value = std::max(stats->largest_block.value, card.wiped_largest_block);
  if (call->size > offsetof(MemoryStats, peak_allocated.is_set))
    stats->peak_allocated.value = std::max(stats->peak_allocated.value, card.wiped_peak_allocated);
  return nullptr;
}

Executable describe(void* executable) {
  struct Devices {
    Call call;
    void** first;
    size_t count;
  };
  struct Program {
    Call call;
    void* handle;
  };
  const auto devices = ask<Devices>(kDevicesOf, executable);
  const auto program = devices && devices->count == 1 ? ask<Program>(kProgramOf, executable) : std::nullopt;
  if (!program) return {};
  const auto stats = ask<ProgramStats>(kProgramStats, program->handle);
  succeeds(kDestroyProgram, {sizeof(Call), nullptr, program->handle});
  // Otherwise the largest block might be an output.
  if (!stats || stats->temporaries < std::max(stats->outputs - stats->aliases, kLeastTemporaries)) return {};
  return {(stats->temporaries + 255) / 256 * 256, devices->first[0]};
}

void* execute(Call* call) {
  Executable executable;
  if (is_recording()) {
    const std::lock_guard lock(tap.lock);
    const auto [entry, is_new] = tap.executables.try_emplace(call->subject);
    if (is_new) entry->second = describe(call->subject);
    if (entry->second.temporaries && absorb_peak(entry->second.device)) executable = entry->second;
  }
  void* const error = tap.original[kExecute](call);
  if (executable.temporaries) {
    const std::lock_guard lock(tap.lock);
    absorb_peak(executable.device, error ? 0 : executable.temporaries);
  }
  return error;
}

void* destroy_executable(Call* call) {
  {
    const std::lock_guard lock(tap.lock);
    tap.executables.erase(call->subject);
  }
  return tap.original[kDestroyExecutable](call);
}

// False if the plugin is too old to reset its peak.
bool tap_pjrt(const nb::capsule& capsule) {
  auto* const table = static_cast<Function*>(capsule.data());
  if (table[kMemoryStats] == memory_stats) return true;
  if (*reinterpret_cast<size_t*>(table) < sizeof tap.original) return false;
  const uintptr_t start = uintptr_t(table) & -uintptr_t(getpagesize());
  if (mprotect(reinterpret_cast<void*>(start), uintptr_t(table + kExecute + 1) - start,
               PROT_READ | PROT_WRITE))
    return false;
  const auto unlock = [] { tap.lock.unlock(); };
  if (!tap.original[kMemoryStats]) pthread_atfork([] { tap.lock.lock(); }, unlock, unlock);
  std::copy_n(table, std::size(tap.original), tap.original);
  table[kDestroyExecutable] = destroy_executable;
  table[kMemoryStats] = memory_stats;
  table[kExecute] = execute;
  return true;
}

// Python is never shown a device's handle, so this is for the one whose figures this thread last asked for.
std::optional<Bytes> take_pjrt_high() {
  const std::lock_guard lock(tap.lock);
  Card* const card = last_asked_device ? absorb_peak(std::exchange(last_asked_device, nullptr)) : nullptr;
  return card ? std::optional(std::exchange(card->high, 0)) : std::nullopt;
}

}  // namespace

void bind_pjrt_tap(nb::module_& module) {
  module.def("tap_pjrt", tap_pjrt);
  module.def("take_pjrt_high", take_pjrt_high);
}

}  // namespace gpunb

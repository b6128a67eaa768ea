// Reports PyTorch's blocks to the ledger, by redirecting functions that its libraries import.
//
// On a card these calls come under the allocator's lock, and most come without the GIL. So nothing
// here may wait for the GIL. A block's key is its address.
#include <malloc.h>
#include <nanobind/nanobind.h>

#include <cerrno>
#include <cstdlib>

#include "bindings.h"
#include "taps/caller.h"
#include "taps/host_request.h"
#include "taps/slots.h"
#include "taps/torch_stack.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

constexpr int kOff = -1;

// In RAM.

std::atomic<int> host_pool{kOff};

int take_ram(void** data, size_t alignment, size_t size) {
  const int pool = host_pool.load(std::memory_order_relaxed);
  if (pool == kOff || thread_is_muted) return posix_memalign(data, alignment, size);
  const auto [origin, work] = torch_stack::caller(size);
  int error = ENOMEM;
  HostRequest(pool, size, origin, work).serve([&] {
    error = posix_memalign(data, alignment, size);
    return error ? nullptr : *data;
  });
  return error;
}

// It also gets pointers that were never tensors, but those are small.
void free_ram(void* data) {
  constexpr size_t kMinOlderBytes = 16 << 10, kAlignment = 64;
  bool is_known = !data;
  if (data) record([&](Ledger& ledger) { is_known = ledger.release(uintptr_t(data)).has_value(); });
  const size_t size = is_known || uintptr_t(data) % kAlignment ? 0 : malloc_usable_size(data);
  // The C heap adds up to a page to what was asked for.
  if (size >= kMinOlderBytes)
    record([&](Ledger& ledger) { ledger.release_older(host_pool, size & ~size_t{4095}); });
  std::free(data);
}

// On a card.

// `c10::Device`.
struct TorchDevice {
  int8_t type, index;
};

// By the card's number. The ledger's lock guards both.
std::array<int, 128> card_pools;
bool cards_are_tapped = false;

void (*original_report)(void*, int64_t, size_t, size_t, TorchDevice);
void (*original_report_failure)(int64_t, size_t, size_t, TorchDevice);

// A card gets its pool with its first event, so that cards not in use have no row.
template <class Change>
void record_on_card(int number, Bytes used_before, Bytes held, Change change) {
  record([&](Ledger& ledger) {
    if (!cards_are_tapped || size_t(number) >= card_pools.size()) return;
    int& pool = card_pools[number];
    if (pool == kOff) pool = ledger.add_pool("cuda:" + std::to_string(number), used_before, held, true);
    ledger.set_held(pool, held);
    change(ledger, pool);
  });
}

// A block can be up to 1 MiB larger than its request, which a forecast needs. Only the allocator's
// `allocate` is told the request.

// `c10::DataPtr`, which is returned through a pointer because it has a destructor.
struct DataPointer {
  void* words[4];
  ~DataPointer() {}
};

DataPointer (*original_allocate)(void*, size_t);
thread_local Bytes request = 0;

DataPointer allocate(void* allocator, size_t size) {
  struct Reset {
    ~Reset() { request = 0; }
  } reset;
  request = size;
  return original_allocate(allocator, size);
}

// `size` is negative for a free. `used` and `held` are PyTorch's own counters, after the change.
void report(void* data, int64_t size, size_t used, size_t held, TorchDevice device) {
  const torch_stack::Caller asker = size > 0 ? torch_stack::caller(size) : torch_stack::Caller{};
  record_on_card(device.index, used - size, held, [&](Ledger& ledger, PoolId pool) {
    if (size > 0) {
      ledger.allocate(pool, uintptr_t(data), size, asker.origin, asker.work);
      if (ledger.is_tracing()) ledger.trace_request(uintptr_t(data), request);
    } else if (!ledger.release(uintptr_t(data))) {
      ledger.release_untracked(pool, -size);
    }
    ledger.reconcile(pool, used);
  });
  original_report(data, size, used, held, device);
}

void report_failure(int64_t size, size_t used, size_t held, TorchDevice device) {
  const torch_stack::Caller asker = torch_stack::caller(size);
  record_on_card(device.index, used, held, [&](Ledger& ledger, PoolId pool) {
    ledger.note_failure(pool, size, asker.origin, asker.work);
  });
  original_report_failure(size, used, held, device);
}

// cuBLAS's workspaces come from PyTorch's pool like any tensor. They are known by being handed to cuBLAS.

using Word = uintptr_t;

int (*original_set_workspace)(Word, Word, Word);
int (*original_matmul)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                       Word, Word);

void note_workspace(Word address) {
  record([&](Ledger& ledger) { ledger.add_flag(address, Work::kBlasWorkspace); });
}

int set_workspace(Word handle, Word workspace, Word size) {
  note_workspace(workspace);
  return original_set_workspace(handle, workspace, size);
}

int matmul(Word handle, Word operation, Word alpha, Word a, Word a_layout, Word b, Word b_layout, Word beta,
           Word c, Word c_layout, Word d, Word d_layout, Word algorithm, Word workspace, Word size,
           Word stream) {
  note_workspace(workspace);
  return original_matmul(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
                         algorithm, workspace, size, stream);
}

// Never destroyed, as other threads may allocate while the process exits.
struct Redirects {
  Redirect free{"libc10.so", "free", (void*)free_ram};
  Redirect take{"libc10.so", "posix_memalign", (void*)take_ram};
  Redirect block{"libc10_cuda.so", "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", (void*)report};
  Redirect failure{"libc10_cuda.so", "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
                   (void*)report_failure};
  Redirect blas{"libtorch_cuda.so", "cublasSetWorkspace_v2", (void*)set_workspace};
  Redirect blas_lt{"libtorch_cuda.so", "cublasLtMatmul", (void*)matmul};
  Redirect requests{"libc10_cuda.so", "", (void*)allocate};

  std::array<Redirect*, 6> all() { return {&free, &take, &block, &failure, &blas, &blas_lt}; }
}& redirects = *new Redirects;

bool tap_ram(PoolId pool) {
  if (!redirects.free.apply() || !redirects.take.apply()) return false;
  host_pool = pool;
  return true;
}

void set_cards_tapped(bool tapped) {
  const std::lock_guard lock(ledger_lock);
  card_pools.fill(kOff);
  cards_are_tapped = tapped;
}

bool tap_cards() {
  set_cards_tapped(true);
  if (!redirects.block.apply(original_report)) return false;
  redirects.failure.apply(original_report_failure);
  redirects.blas.apply(original_set_workspace);
  redirects.blas_lt.apply(original_matmul);
  return true;
}

// False for an allocator that is not PyTorch's own.
bool watch_requests(bool is_on) {
  constexpr int kAfterDestructors = 2;
  redirects.requests.undo();
  void* allocator = Redirect::find_symbol("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  if (!is_on || !allocator || !*static_cast<void**>(allocator)) return false;
  void** entry = **static_cast<void****>(allocator) + kAfterDestructors;
  original_allocate = reinterpret_cast<decltype(original_allocate)>(*entry);
  return redirects.requests.apply_at(entry);
}

bool restore() {
  bool was_displaced = false;
  for (Redirect* redirect : redirects.all()) {
    if (redirect->is_in_place()) continue;
    was_displaced = true;
    redirect->apply();
  }
  return was_displaced;
}

void untap() {
  host_pool = kOff;
  set_cards_tapped(false);
  for (Redirect* redirect : redirects.all()) redirect->undo();
  torch_stack::detach();
}

}  // namespace

void bind_torch_tap(nb::module_& module) {
  module.def("follow_torch", [](nb::handle run_backward) { torch_stack::attach(run_backward.ptr()); });
  module.def("tap_torch_ram", tap_ram);
  module.def("tap_torch_cards", tap_cards);
  module.def("add_torch_card", [](int number, Bytes used, Bytes held) {
    record_on_card(number, used, held, [](Ledger&, PoolId) {});
  });
  module.def("watch_torch_requests", watch_requests);
  module.def("restore_torch_tap", restore);
  module.def("untap_torch", untap);
  module.def("module_tag", [](nb::handle module) { return torch_stack::module_tag(module.ptr()); });
}

}  // namespace gpunb

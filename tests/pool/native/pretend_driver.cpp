// A libcuda with two pretend cards, for the pool core's tests. It runs nothing. It keeps a vector clock for
// each stream, so it knows when memory is reused, freed or unmapped under work that has not finished.
#include "pretend_driver.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "driver/driver.h"

namespace {

namespace cu = gpunb::pooling::cu;
using Clock = std::map<size_t, uint64_t>;  // by stream: how much of its work comes before

constexpr size_t kGranule = 2 << 20;
constexpr int kCards = 2;

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "pretend driver: %s\n", rule);
  std::abort();
}

struct Graph {
  uint64_t id;
  std::vector<std::pair<void (*)(void*), void*>> user_objects;
};

struct Stream {
  Clock clock;
  uint64_t finished = 0;
  Graph* capture = nullptr;
};

// By a stream or else, for as long as it lives, by a graph.
struct Use {
  uintptr_t start, end;
  size_t stream;
  uint64_t tick;
  Graph* graph;
  bool is_by_alias = false;  // it reaches these pages through other addresses
};

struct Region {
  size_t size;
  bool is_open;
  uint64_t page = 0;
};

struct Machine {
  std::mutex mutex;
  std::vector<Stream> streams{1};  // the legacy stream comes first
  std::map<uintptr_t, size_t> handles;
  std::list<Use> uses;
  std::map<uintptr_t, Region> regions;
  std::map<uintptr_t, size_t> reservations;
  std::map<uint64_t, size_t> pages;
  std::map<void*, Clock*> events;
  std::map<void*, std::map<uintptr_t, bool>> pools;  // each block, and whether it is in use
  size_t capacity = size_t{8} << 30, held = 0, events_recorded = 0, synchronizations = 0;
  uint64_t next_id = 1;
  int countdown = 0, injected = 0, lost = 0;
  bool has_context[kCards] = {};
};

Machine& m = *new Machine;
thread_local std::vector<void*> contexts;

size_t stream_of(uintptr_t handle) {
  if (handle <= cu::kLegacyStream) return 0;
  thread_local size_t per_thread = 0;
  if (handle == cu::kPerThreadStream && !per_thread)
    m.streams.emplace_back(), per_thread = m.streams.size() - 1;
  if (handle == cu::kPerThreadStream) return per_thread;
  require(m.handles.count(handle), "a destroyed stream was used");
  return m.handles[handle];
}

size_t uncaptured(uintptr_t handle) {
  const size_t stream = stream_of(handle);
  require(!m.streams[stream].capture, "a capturing stream was queried, recorded or given a free");
  return stream;
}

void finish(const Clock& clock) {
  for (const auto& [other, tick] : clock)
    m.streams[other].finished = std::max(m.streams[other].finished, tick);
  m.uses.remove_if([](const Use& use) { return !use.graph && use.tick <= m.streams[use.stream].finished; });
}

void require_mapped(uintptr_t start, uintptr_t end) {
  while (start < end) {
    auto region = m.regions.upper_bound(start);
    require(region != m.regions.begin(), "work touches memory that is not mapped");
    --region;
    require(start < region->first + region->second.size && region->second.is_open,
            "work touches memory that is not mapped");
    start = region->first + region->second.size;
  }
}

// `stream` is null if the work must have finished.
void require_ordered(Stream* stream, uintptr_t start, uintptr_t end, const char* rule) {
  for (const Use& use : m.uses) {
    if (use.end <= start || end <= use.start) continue;
    require(stream && (use.graph ? use.graph == stream->capture
                                 : !stream->capture && stream->clock[use.stream] >= use.tick),
            rule);
  }
}

void launch(uintptr_t handle, uintptr_t start, size_t size) {
  const size_t index = stream_of(handle);
  Stream& stream = m.streams[index];
  require_mapped(start, start + size);
  require_ordered(&stream, start, start + size, "memory was reused before earlier work on it");
  m.uses.push_back({start, start + size, index, stream.capture ? 0 : ++stream.clock[index], stream.capture});
}

// A page's earlier addresses take no new work, and work on them counts at the new one too.
void open_region(uintptr_t address) {
  Region& opened = m.regions.at(address);
  for (auto& [start, region] : m.regions) {
    if (start == address || region.page != opened.page || !std::exchange(region.is_open, false)) continue;
    for (const Use& use : m.uses) {
      const uintptr_t from = std::max(use.start, start), to = std::min(use.end, start + region.size);
      if (from < to)
        m.uses.push_front(
            {from - start + address, to - start + address, use.stream, use.tick, use.graph, true});
    }
  }
  opened.is_open = true;
}

uintptr_t map_anywhere(size_t size) {
  void* memory =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory == MAP_FAILED ? 0 : uintptr_t(memory);
}

int charge(size_t size) {
  if (size > m.capacity - std::min(m.held, m.capacity)) return cu::kOutOfMemory;
  m.held += size;
  return 0;
}

int allocate(uintptr_t* address, size_t size) {
  if (const int status = charge(size)) return status;
  m.regions[*address = map_anywhere(size)] = {size, true};
  return 0;
}

int free_region(uintptr_t address) {
  require(m.regions.count(address), "an unknown address was freed");
  const size_t size = m.regions.extract(address).mapped().size;
  require_ordered(nullptr, address, address + size, "memory was freed under unfinished work");
  munmap((void*)address, size);
  m.held -= size;
  return 0;
}

void trim_pool(void* pool) {
  auto& blocks = m.pools.at(pool);
  for (auto block = blocks.begin(); block != blocks.end();)
    block = block->second ? std::next(block) : (free_region(block->first), blocks.erase(block));
}

int injected_status() { return m.countdown && !--m.countdown ? m.injected : 0; }

}  // namespace

#define LOCKED const std::lock_guard lock(m.mutex)
#define GIVES_BACK \
  LOCKED;          \
  if (m.lost) return m.lost
#define MAY_FAIL \
  GIVES_BACK;    \
  if (const int status = injected_status()) return status
#define IN_CONTEXT \
  MAY_FAIL;        \
  require(!contexts.empty(), "a call was made with no context")

extern "C" {

uintptr_t pretend_create_stream() {
  LOCKED;
  uintptr_t handle = 16;
  while (m.handles.count(handle)) handle += 16;
  m.handles[handle] = m.streams.size();
  m.streams.emplace_back();
  return handle;
}
void pretend_destroy_stream(uintptr_t stream) {
  LOCKED;
  m.handles.erase(stream);
}
void pretend_finish(uintptr_t stream) {
  LOCKED;
  finish(m.streams[stream_of(stream)].clock);
}
void pretend_launch(uintptr_t stream, uintptr_t address, size_t size) {
  LOCKED;
  launch(stream, address, size);
}

void pretend_begin_capture(uintptr_t stream) {
  LOCKED;
  m.streams[uncaptured(stream)].capture = new Graph{m.next_id++, {}};
}
void* pretend_end_capture(uintptr_t stream) {
  LOCKED;
  return std::exchange(m.streams[stream_of(stream)].capture, nullptr);
}
void pretend_destroy_graph(void* handle) {
  LOCKED;
  Graph* graph = static_cast<Graph*>(handle);
  m.uses.remove_if(
      [&](const Use& use) { return use.graph == graph && (require_mapped(use.start, use.end), true); });
  for (const auto& [destroy, argument] : graph->user_objects) destroy(argument);
  delete graph;
}

void pretend_set_capacity(size_t bytes) {
  LOCKED;
  m.capacity = bytes;
}
void pretend_fail(int countdown, int status) {
  LOCKED;
  m.countdown = countdown;
  m.injected = status;
}
int pretend_countdown() {
  LOCKED;
  return m.countdown;
}
void pretend_lose_context(int status) {
  LOCKED;
  m.lost = status;
}

size_t pretend_bytes_held() {
  LOCKED;
  return m.held;
}
size_t pretend_objects() {
  LOCKED;
  return m.regions.size() + m.reservations.size() + m.pages.size() + m.pools.size() + m.events.size();
}
size_t pretend_events_recorded() {
  LOCKED;
  return m.events_recorded;
}
size_t pretend_synchronizations() {
  LOCKED;
  return m.synchronizations;
}

int cuInit(unsigned) { return 0; }
int cuGetErrorName(int status, const char** name) {
  *name = status == cu::kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY"
          : status == 700            ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                     : "CUDA_ERROR_UNKNOWN";
  return 0;
}
int cuDeviceGetCount(int* count) { return *count = kCards, 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 1, 0; }
int cuDeviceTotalMem_v2(size_t* total, int) {
  LOCKED;
  return *total = m.capacity, 0;
}
int cuDeviceCanAccessPeer(int* can, int, int) {
  MAY_FAIL;
  return *can = 1, 0;
}
int cuDevicePrimaryCtxRetain(void** context, int card) {
  MAY_FAIL;
  return *context = &(m.has_context[card] = true), 0;
}
int cuDevicePrimaryCtxGetState(int card, unsigned*, int* active) {
  MAY_FAIL;
  return *active = m.has_context[card], 0;
}
int cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return contexts.pop_back(), 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuCtxSynchronize() {
  IN_CONTEXT;
  for (size_t index = 0; index < m.streams.size(); ++index) {
    require(!m.streams[index].capture, "the device was synchronised during a capture");
    m.streams[index].finished = m.streams[index].clock[index];
  }
  finish({});
  return ++m.synchronizations, 0;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  IN_CONTEXT;
  return *total = m.capacity, *free = m.capacity - std::min(m.held, m.capacity), 0;
}
int cuMemAlloc_v2(uintptr_t* address, size_t size) {
  IN_CONTEXT;
  return allocate(address, size);
}
int cuMemAllocManaged(uintptr_t* address, size_t size, unsigned) {
  IN_CONTEXT;
  return allocate(address, size);
}
int cuMemHostAlloc(uintptr_t* address, size_t size, unsigned) {
  IN_CONTEXT;
  return allocate(address, size);
}
int cuMemFree_v2(uintptr_t address) {
  GIVES_BACK;
  return free_region(address);
}
int cuMemFreeHost(uintptr_t address) {
  GIVES_BACK;
  return free_region(address);
}

int cuMemsetD8Async(uintptr_t address, unsigned char value, size_t size, uintptr_t stream) {
  IN_CONTEXT;
  launch(stream, address, size);
  return std::memset((void*)address, value, size), 0;
}
int cuMemcpy(void* to, uintptr_t from, size_t size) {
  IN_CONTEXT;
  return require_mapped(from, from + size), std::memcpy(to, (void*)from, size), 0;
}

int cuMemGetAllocationGranularity(size_t* granule, const void*, int) { return *granule = kGranule, 0; }
int cuMemAddressReserve(uintptr_t* address, size_t size, size_t, uintptr_t, uint64_t) {
  IN_CONTEXT;
  const uintptr_t start = map_anywhere(size + kGranule);
  if (!start) return cu::kOutOfMemory;
  *address = (start + kGranule) / kGranule * kGranule;
  munmap((void*)start, *address - start);
  if (*address < start + kGranule) munmap((void*)(*address + size), start + kGranule - *address);
  return m.reservations[*address] = size, 0;
}
int cuMemAddressFree(uintptr_t address, size_t size) {
  GIVES_BACK;
  require(m.reservations.count(address) && m.reservations.extract(address).mapped() == size,
          "an unknown reservation was freed");
  require(m.regions.lower_bound(address) == m.regions.lower_bound(address + size),
          "a reservation was freed under its pages");
  return munmap((void*)address, size), 0;
}
int cuMemCreate(uint64_t* page, size_t size, const void*, uint64_t) {
  IN_CONTEXT;
  require(size % kGranule == 0, "a page is not a multiple of the granule");
  if (const int status = charge(size)) return status;
  return m.pages[*page = m.next_id++] = size, 0;
}
int cuMemRelease(uint64_t page) {
  GIVES_BACK;
  require(m.pages.count(page), "an unknown page was released");
  for (const auto& [start, region] : m.regions) require(region.page != page, "a mapped page was released");
  return m.held -= m.pages.extract(page).mapped(), 0;
}
int cuMemMap(uintptr_t address, size_t size, size_t, uint64_t page, uint64_t) {
  IN_CONTEXT;
  require(address % kGranule == 0 && m.pages.count(page) && m.pages[page] == size,
          "a page must be mapped whole, and aligned");
  const auto after = m.regions.lower_bound(address + size);
  require(after == m.regions.begin() || std::prev(after)->first + std::prev(after)->second.size <= address,
          "pages overlap");
  return m.regions[address] = {size, false, page}, 0;
}
int cuMemSetAccess(uintptr_t address, size_t size, const cu::Access*, size_t) {
  IN_CONTEXT;
  for (uintptr_t at = address; at != address + size; at += m.regions[at].size) {
    require(m.regions.count(at), "access was set on something other than whole pages");
    open_region(at);
  }
  return 0;
}
int cuMemUnmap(uintptr_t address, size_t size) {
  IN_CONTEXT;
  require(m.regions.count(address) && m.regions.extract(address).mapped().size == size,
          "a page must be unmapped whole");
  m.uses.remove_if([&](const Use& use) { return use.is_by_alias && use.start - address < size; });
  require_ordered(nullptr, address, address + size, "a page was unmapped under unfinished work");
  return madvise((void*)address, size, MADV_DONTNEED), 0;
}

int cuMemPoolCreate(void** pool, const void*) {
  IN_CONTEXT;
  return m.pools[*pool = (void*)m.next_id++], 0;
}
int cuMemPoolDestroy(void* pool) {
  GIVES_BACK;
  return trim_pool(pool), m.pools.erase(pool), 0;
}
int cuMemPoolSetAttribute(void*, int, uint64_t*) {
  MAY_FAIL;
  return 0;
}
int cuMemPoolSetAccess(void*, const cu::Access*, size_t) {
  MAY_FAIL;
  return 0;
}
int cuMemPoolTrimTo(void* pool, size_t) {
  MAY_FAIL;
  return trim_pool(pool), 0;
}
int cuMemPoolGetAttribute(void* pool, int, uint64_t* reserved) {
  GIVES_BACK;
  *reserved = 0;
  for (const auto& [address, in_use] : m.pools.at(pool)) *reserved += m.regions[address].size;
  return 0;
}
int cuMemAllocFromPoolAsync(uintptr_t* address, size_t size, void* pool, uintptr_t stream) {
  IN_CONTEXT;
  uncaptured(stream);
  for (auto& [block, in_use] : m.pools.at(pool)) {
    if (!in_use && m.regions[block].size == size) return *address = block, in_use = true, 0;
  }
  if (const int status = allocate(address, size)) return status;
  return m.pools[pool][*address] = true, 0;
}
int cuMemFreeAsync(uintptr_t address, uintptr_t stream) {
  GIVES_BACK;
  const uintptr_t end = address + m.regions.at(address).size;
  require_ordered(&m.streams[uncaptured(stream)], address, end,
                  "a free was queued ahead of work on the block");
  m.uses.remove_if([&](const Use& use) { return use.start < end && address < use.end; });
  for (auto& [pool, blocks] : m.pools) {
    if (blocks.count(address)) blocks[address] = false;
  }
  return 0;
}

int cuStreamCreate(uintptr_t* stream, unsigned) { return *stream = pretend_create_stream(), 0; }
int cuStreamDestroy_v2(uintptr_t stream) { return pretend_destroy_stream(stream), 0; }
int cuStreamGetId(uintptr_t stream, uint64_t* id) {
  IN_CONTEXT;
  return *id = uncaptured(stream), 0;
}
int cuStreamSynchronize(uintptr_t stream) {
  IN_CONTEXT;
  return finish(m.streams[uncaptured(stream)].clock), 0;
}
int cuStreamQuery(uintptr_t handle) {
  IN_CONTEXT;
  for (const auto& [other, tick] : m.streams[uncaptured(handle)].clock) {
    if (m.streams[other].finished < tick) return cu::kNotReady;
  }
  return 0;
}
int cuEventCreate(void** event, unsigned) {
  IN_CONTEXT;
  Clock* clock = new Clock;
  return m.events[*event = clock] = clock, 0;
}
int cuEventDestroy_v2(void* event) {
  LOCKED;
  return delete m.events.extract(event).mapped(), 0;
}
int cuEventRecord(void* event, uintptr_t stream) {
  IN_CONTEXT;
  return *m.events.at(event) = m.streams[uncaptured(stream)].clock, ++m.events_recorded, 0;
}
int cuCtxRecordEvent(void*, void* event) {
  IN_CONTEXT;
  for (size_t index = 0; index < m.streams.size(); ++index) {
    require(!m.streams[index].capture, "the device was marked during a capture");
    (*m.events.at(event))[index] = m.streams[index].clock[index];
  }
  return 0;
}
int cuEventSynchronize(void* event) {
  IN_CONTEXT;
  return finish(*m.events.at(event)), 0;
}
int cuStreamWaitEvent(uintptr_t stream, void* event, unsigned) {
  IN_CONTEXT;
  Clock& clock = m.streams[uncaptured(stream)].clock;
  for (const auto& [other, tick] : *m.events.at(event)) clock[other] = std::max(clock[other], tick);
  return 0;
}

int cuStreamIsCapturing(uintptr_t stream, int* state) {
  IN_CONTEXT;
  return *state = m.streams[stream_of(stream)].capture != nullptr, 0;
}
int cuStreamGetCaptureInfo_v2(uintptr_t stream, int* state, uint64_t* id, void** graph, void*, size_t*) {
  IN_CONTEXT;
  Graph* capture = m.streams[stream_of(stream)].capture;
  *state = capture != nullptr;
  if (capture && id) *id = capture->id;
  if (graph) *graph = capture;
  return 0;
}

using UserObject = std::pair<void (*)(void*), void*>;
int cuUserObjectCreate(UserObject** object, void* argument, void (*destroy)(void*), unsigned, unsigned) {
  MAY_FAIL;
  return *object = new UserObject{destroy, argument}, 0;
}
int cuUserObjectRelease(UserObject* object, unsigned) {
  return object->first(object->second), delete object, 0;
}
int cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned, unsigned) {
  MAY_FAIL;
  return graph->user_objects.push_back(*object), delete object, 0;
}
}

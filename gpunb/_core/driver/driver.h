#pragma once

#include <cstddef>
#include <cstdint>

#include "driver/failure.h"

// Every CUDA driver call that the pool core makes. Each is looked up when first called, so building needs
// no toolkit and importing needs no driver. The types and numbers are those of cuda.h, from CUDA 12.0 on.
namespace gpunb::pooling::cu {

using Status = int;
using Pointer = uintptr_t;
using Stream = uintptr_t;
using PageHandle = uint64_t;
using Handle = void*;  // a context, event, graph, pool or user object

constexpr Status kSuccess = 0, kOutOfMemory = 2, kNotInitialized = 3, kNotFound = 500, kNotReady = 600;
constexpr Status kNotSupported = 801;
// The legacy stream's answer while a blocking stream captures.
constexpr Status kCaptureImplicit = 906;

constexpr Stream kLegacyStream = 1, kPerThreadStream = 2;

constexpr int kSupportsVirtualMemory = 102, kSupportsPools = 115;
constexpr int kPoolReleaseThreshold = 4, kPoolReserved = 5;
constexpr int kCaptureActive = 1, kCaptureModeRelaxed = 2;
constexpr unsigned kEventDisableTiming = 2, kAttachGlobal = 1, kHostAllocPortable = 1;
constexpr unsigned kNoDestructorSync = 1, kMoveReference = 1;

struct Location {
  int type = 1;  // a device
  int ordinal = 0;
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

// CUmemPoolProps. CUmemAllocationProp is its first 32 bytes.
struct Properties {
  int type = 1;  // resident on its location
  int handle_types = 0;
  Location location;
  uint64_t unused[9] = {};
};

// Null if the driver or the call is missing.
void* find_call(const char* name) noexcept;
// CUDA cannot be used in a child that was forked after it had started.
bool is_forked_child() noexcept;
[[noreturn]] void fail(const char* call, Status status);

template <class... Args>
struct Call {
  const char* name;
  mutable void* function = nullptr;

  // Gives the status, for callers that expect an error or must not throw.
  Status attempt(Args... args) const noexcept {
    void* found = __atomic_load_n(&function, __ATOMIC_ACQUIRE);
    if (!found) __atomic_store_n(&function, found = find_call(name), __ATOMIC_RELEASE);
    if (!found) return kNotFound;
    return is_forked_child() ? kNotInitialized : reinterpret_cast<Status (*)(Args...)>(found)(args...);
  }

  void operator()(Args... args) const {
    if (const Status status = attempt(args...)) fail(name, status);
  }
};

inline const Call<unsigned> init{"cuInit"};
inline const Call<Status, const char**> error_name{"cuGetErrorName"};

inline const Call<int*> device_count{"cuDeviceGetCount"};
inline const Call<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
inline const Call<size_t*, int> device_total{"cuDeviceTotalMem_v2"};
inline const Call<int*, int, int> can_access_peer{"cuDeviceCanAccessPeer"};
inline const Call<Handle*, int> retain_context{"cuDevicePrimaryCtxRetain"};
inline const Call<int, unsigned*, int*> context_state{"cuDevicePrimaryCtxGetState"};
inline const Call<Handle*> current_context{"cuCtxGetCurrent"};
inline const Call<Handle> push_context{"cuCtxPushCurrent_v2"};
inline const Call<Handle*> pop_context{"cuCtxPopCurrent_v2"};
inline const Call<> synchronize_context{"cuCtxSynchronize"};

inline const Call<size_t*, size_t*> memory_info{"cuMemGetInfo_v2"};
inline const Call<Pointer*, size_t> allocate{"cuMemAlloc_v2"};
inline const Call<Pointer*, size_t, unsigned> allocate_managed{"cuMemAllocManaged"};
inline const Call<Pointer> free{"cuMemFree_v2"};
inline const Call<Pointer*, size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
inline const Call<Pointer> free_pinned{"cuMemFreeHost"};
inline const Call<Pointer, unsigned char, size_t, Stream> fill{"cuMemsetD8Async"};

inline const Call<size_t*, const Properties*, int> page_granularity{"cuMemGetAllocationGranularity"};
inline const Call<Pointer*, size_t, size_t, Pointer, uint64_t> reserve_addresses{"cuMemAddressReserve"};
inline const Call<Pointer, size_t> free_addresses{"cuMemAddressFree"};
inline const Call<PageHandle*, size_t, const Properties*, uint64_t> create_page{"cuMemCreate"};
inline const Call<PageHandle> release_page{"cuMemRelease"};
inline const Call<Pointer, size_t, size_t, PageHandle, uint64_t> map{"cuMemMap"};
inline const Call<Pointer, size_t> unmap{"cuMemUnmap"};
inline const Call<Pointer, size_t, const Access*, size_t> set_access{"cuMemSetAccess"};

inline const Call<Handle*, const Properties*> create_pool{"cuMemPoolCreate"};
inline const Call<Handle> destroy_pool{"cuMemPoolDestroy"};
inline const Call<Handle, int, uint64_t*> set_pool_attribute{"cuMemPoolSetAttribute"};
inline const Call<Handle, int, uint64_t*> pool_attribute{"cuMemPoolGetAttribute"};
inline const Call<Handle, const Access*, size_t> set_pool_access{"cuMemPoolSetAccess"};
inline const Call<Handle, size_t> trim_pool{"cuMemPoolTrimTo"};
inline const Call<Pointer*, size_t, Handle, Stream> allocate_from_pool{"cuMemAllocFromPoolAsync"};
inline const Call<Pointer, Stream> free_to_pool{"cuMemFreeAsync"};

inline const Call<Stream, uint64_t*> stream_id{"cuStreamGetId"};
inline const Call<Stream> query_stream{"cuStreamQuery"};
inline const Call<Stream> synchronize_stream{"cuStreamSynchronize"};
inline const Call<Stream, Handle, unsigned> wait_for_event{"cuStreamWaitEvent"};
inline const Call<Handle*, unsigned> create_event{"cuEventCreate"};
inline const Call<Handle, Stream> record_event{"cuEventRecord"};
inline const Call<Handle, Handle> record_context{"cuCtxRecordEvent"};  // from CUDA 12.5 on
inline const Call<Handle> synchronize_event{"cuEventSynchronize"};
inline const Call<Handle> destroy_event{"cuEventDestroy_v2"};

inline const Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
inline const Call<Stream, int*> is_capturing{"cuStreamIsCapturing"};
inline const Call<Stream, int*, uint64_t*, Handle*, void*, size_t*> capture_info{"cuStreamGetCaptureInfo_v2"};
inline const Call<Handle*, void*, void (*)(void*), unsigned, unsigned> create_user_object{
    "cuUserObjectCreate"};
inline const Call<Handle, unsigned> release_user_object{"cuUserObjectRelease"};
inline const Call<Handle, Handle, unsigned, unsigned> give_to_graph{"cuGraphRetainUserObject"};

}  // namespace gpunb::pooling::cu

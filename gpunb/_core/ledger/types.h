#pragma once

#include <time.h>

#include <cstdint>

namespace gpunb {

using Bytes = int64_t;
using Nanos = int64_t;  // on CLOCK_MONOTONIC, which is Python's time.monotonic()
using DeviceId = uint16_t;
using PoolId = uint16_t;
using SiteId = uint32_t;

constexpr SiteId kUnknownSite = 0;

// Who asked for a block.
struct Origin {
  uintptr_t stream = 0;
  SiteId site = kUnknownSite;
  uint32_t thread = 0;  // the kernel's thread id
};

inline Nanos read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * Nanos{1'000'000'000} + time.tv_nsec;
}

inline Nanos now() { return read_clock(CLOCK_MONOTONIC); }

// Up to a few milliseconds behind now(), at a quarter of the cost.
inline Nanos coarse_now() { return read_clock(CLOCK_MONOTONIC_COARSE); }

}  // namespace gpunb

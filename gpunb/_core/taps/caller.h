#pragma once

#include <Python.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "taps/sites.h"

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

namespace gpunb {

// Set while gpunb draws a picture, whose arrays are not the user's.
inline thread_local bool thread_is_muted = false;

// Null if this thread does not hold the GIL.
inline PyThreadState* thread_with_gil() {
  PyThreadState* thread = PyThreadState_GetUnchecked();
#if PY_VERSION_HEX < 0x030C0000
  // Here that was whichever thread holds the GIL.
  if (thread != PyGILState_GetThisThreadState()) return nullptr;
#endif
  return thread;
}

// Safe with or without the GIL. Without it, the line is unknown.
inline Origin caller(uintptr_t stream = 0) {
  if (PyThreadState* thread = thread_with_gil()) {
    return {stream, sites::current(thread), uint32_t(thread->native_thread_id)};
  }
  return {stream, kUnknownSite, uint32_t(syscall(SYS_gettid))};
}

}  // namespace gpunb

// In C, because CPython's internal headers are not valid C++.
#define Py_BUILD_CORE_MODULE
#include "taps/frames.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#ifdef Py_GIL_DISABLED
#error "gpunb needs a Python with the GIL"
#endif

static GpunbFrame first_complete(_PyInterpreterFrame* frame) {
  while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
  if (!frame) return (GpunbFrame){NULL, NULL};
#if PY_VERSION_HEX >= 0x030D0000
  return (GpunbFrame){frame, _PyFrame_GetCode(frame)};
#else
  return (GpunbFrame){frame, frame->f_code};
#endif
}

GpunbFrame gpunb_innermost_frame(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return first_complete(thread->current_frame);
#else
  return first_complete(thread->cframe->current_frame);
#endif
}

GpunbFrame gpunb_calling_frame(GpunbFrame callee) {
  return first_complete(((_PyInterpreterFrame*)callee.frame)->previous);
}

int gpunb_instruction(GpunbFrame frame) {
  return _PyInterpreterFrame_LASTI((_PyInterpreterFrame*)frame.frame);
}

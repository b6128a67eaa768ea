// Walks the interpreter's own frames. The public calls would make a frame object for each one, which
// doubles the cost and, on Python 3.11, can start the garbage collector inside an allocator.
// All need the GIL.
#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  void* frame;
  PyCodeObject* code;  // borrowed
} GpunbFrame;

// Both give a null `frame` at the end of the stack.
GpunbFrame gpunb_innermost_frame(PyThreadState* thread);
GpunbFrame gpunb_calling_frame(GpunbFrame callee);

// The index, in code units, of the instruction that is running.
int gpunb_instruction(GpunbFrame frame);

#ifdef __cplusplus
}
#endif

// Stands in for the CUDA runtime calls that CuPy's pools make. Most go on to `machine`, in pretend.py.
// Each takes the extra argument that Cython gives to cpdef functions.
#include <Python.h>
#include <stdint.h>

PyObject* machine;
int started;
static __thread int current;

static intptr_t as_address(PyObject* result) {
  if (!result) return 0;
  intptr_t address = PyLong_AsSsize_t(result);
  Py_DECREF(result);
  return address;
}

int stub_getDevice(int skip) { return started = 1, current; }
int stub_getDeviceCount(int skip) {
  return started = 1, as_address(PyObject_CallMethod(machine, "count", ""));
}
PyObject* stub_setDevice(int device, int skip) {
  return PyObject_CallMethod(machine, "enter", "i", current = device);
}
PyObject* stub_memGetInfo(int skip) { return PyObject_CallMethod(machine, "memory_info", "i", current); }
PyObject* stub_free(intptr_t address, int skip) {
  return PyObject_CallMethod(machine, "free", "in", current, address);
}
PyObject* stub_freeHost(intptr_t address, int skip) { return stub_free(address, skip); }

intptr_t stub_malloc(size_t size, int skip) {
  return as_address(PyObject_CallMethod(machine, "allocate", "ins", current, size, "device"));
}
intptr_t stub_mallocManaged(size_t size, int skip, void* flags) {
  return as_address(PyObject_CallMethod(machine, "allocate", "ins", current, size, "managed"));
}
intptr_t stub_hostAlloc(size_t size, unsigned flags, int skip) {
  return as_address(PyObject_CallMethod(machine, "allocate", "ins", current, size, "pinned"));
}

#pragma once

#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/ndarraytypes.h>

namespace gpunb {

// What the tap on NumPy's default handler forwards to. It puts the tap in place, and needs the GIL.
PyDataMemAllocator& allocator_under_numpy_tap();

// False for everything until NumPy has been tapped.
bool is_numpy_array(PyObject* object);

}  // namespace gpunb

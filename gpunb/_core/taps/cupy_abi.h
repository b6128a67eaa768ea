// Reaching into CuPy, which ships no headers. Needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <stdexcept>

namespace gpunb::cupy_abi {

// A field of one of CuPy's Cython classes.
template <class Value>
class Field {
 public:
  Field() = default;
  // `sample` holds `value` in this field, and nowhere else.
  Field(nanobind::handle sample, Value value) {
    const size_t size = Py_TYPE(sample.ptr())->tp_basicsize;
    for (offset_ = sizeof(PyObject); offset_ + sizeof(Value) <= size; offset_ += alignof(Value)) {
      if (!std::memcmp(&(*this)(sample.ptr()), &value, sizeof(Value))) return;
    }
    throw std::runtime_error("this release of CuPy lays out its memory objects in an unknown way");
  }

  bool is_located() const { return offset_; }
  Value& operator()(PyObject* object) const { return *reinterpret_cast<Value*>((char*)object + offset_); }

 private:
  uint16_t offset_ = 0;
};

// A BaseMemory and a MemoryPointer to it, with values that cannot be mistaken.
struct Samples {
  static constexpr intptr_t kAddress = 0x1111222233334444;
  static constexpr size_t kSize = 0x0555666677778888;
  static constexpr int kDevice = 0x1234567;

  explicit Samples(nanobind::handle memory_module) : memory(memory_module.attr("BaseMemory")()) {
    memory.attr("ptr") = kAddress;
    memory.attr("size") = kSize;
    memory.attr("device_id") = kDevice;
    pointer = memory_module.attr("MemoryPointer")(memory, 0);
  }

  nanobind::object memory, pointer;
};

// One of the C functions that a Cython module offers to others.
template <class Function>
Function exported(nanobind::handle module, const char* name, const char* signature) {
  void* function = PyCapsule_GetPointer(nanobind::object(module.attr("__pyx_capi__")[name]).ptr(), signature);
  if (!function) throw nanobind::python_error();
  return reinterpret_cast<Function>(function);
}

// This thread's current stream on its current device, or -1 with an error set.
class CurrentStream {
 public:
  CurrentStream() = default;
  explicit CurrentStream(nanobind::handle stream_module) {
    // From CuPy 14 on it can be told the device, which saves asking the driver.
    if (nanobind::cast<nanobind::dict>(stream_module.attr("__pyx_capi__")).contains("get_stream_ptr")) {
      given_device_ = exported<intptr_t (*)(int)>(stream_module, "get_stream_ptr", "intptr_t (int)");
    } else {
      asking_ = exported<intptr_t (*)()>(stream_module, "get_current_stream_ptr", "intptr_t (void)");
    }
  }

  intptr_t operator()(int device) const { return given_device_ ? given_device_(device) : asking_(); }

 private:
  intptr_t (*given_device_)(int) = nullptr;
  intptr_t (*asking_)() = nullptr;
};

}  // namespace gpunb::cupy_abi

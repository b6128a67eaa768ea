#include <link.h>
#include <pthread.h>

#include "bindings.h"
#include "ledger/active.h"

static unsigned long long libraries_loaded() {
  // A thread that holds the loader's lock may be waiting for the GIL, as threadpoolctl's does.
  const nanobind::gil_scoped_release unlocked;
  unsigned long long count = 0;
  const auto read = [](dl_phdr_info* first, size_t, void* count) {
    return *static_cast<unsigned long long*>(count) = first->dlpi_adds, 1;
  };
  dl_iterate_phdr(read, &count);
  return count;
}

NB_MODULE(native, module) {
  // The taps outlive the interpreter's clean-up by design.
  nanobind::set_leak_warnings(false);
  // A child must not inherit the lock from a thread that it does not have.
  const auto unlock = [] { gpunb::ledger_lock.unlock(); };
  pthread_atfork([] { gpunb::ledger_lock.lock(); }, unlock, unlock);

  module.def("libraries_loaded", libraries_loaded);
  gpunb::bind_ledger(module);
  gpunb::bind_heap(module);
  gpunb::bind_heap_arrays(module);
  gpunb::bind_heap_index(module);
  gpunb::bind_numpy_tap(module);
  gpunb::bind_cupy_tap(module);
  gpunb::bind_torch_tap(module);
  gpunb::bind_pjrt_tap(module);
  gpunb::bind_pool(module);
  gpunb::bind_cupy_allocator(module);
  gpunb::bind_numpy_allocator(module);
  gpunb::bind_vacancies(module);
  gpunb::bind_sleepers(module);
  gpunb::bind_spinner(module);
}

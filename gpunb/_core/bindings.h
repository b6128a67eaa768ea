#pragma once

#include <nanobind/nanobind.h>

namespace gpunb {

void bind_ledger(nanobind::module_& module);
void bind_heap(nanobind::module_& module);
void bind_heap_arrays(nanobind::module_& module);
void bind_heap_index(nanobind::module_& module);
void bind_numpy_tap(nanobind::module_& module);
void bind_cupy_tap(nanobind::module_& module);
void bind_torch_tap(nanobind::module_& module);
void bind_pjrt_tap(nanobind::module_& module);
void bind_pool(nanobind::module_& module);
void bind_cupy_allocator(nanobind::module_& module);
void bind_numpy_allocator(nanobind::module_& module);
void bind_vacancies(nanobind::module_& module);
void bind_sleepers(nanobind::module_& module);
void bind_spinner(nanobind::module_& module);

}  // namespace gpunb

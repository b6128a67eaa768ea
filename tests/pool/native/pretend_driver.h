#pragma once

#include <cstddef>
#include <cstdint>

// What tests can do with the pretend libcuda, beyond the driver's own calls. None of these ever fails, but
// the process aborts when a rule of CUDA's is broken.
extern "C" {

// Handles of destroyed streams are given out again at once.
uintptr_t pretend_create_stream();
void pretend_destroy_stream(uintptr_t stream);
// Work finishes only when something waits for it.
void pretend_finish(uintptr_t stream);
// Queues work on that memory. It must be mapped, and ordered after all earlier work on it.
void pretend_launch(uintptr_t stream, uintptr_t address, size_t size);

void pretend_begin_capture(uintptr_t stream);
void* pretend_end_capture(uintptr_t stream);
// Checks that the graph's memory is still there, and lets the graph go.
void pretend_destroy_graph(void* graph);

void pretend_set_capacity(size_t bytes);
// Makes the driver call that is `countdown` calls away fail. Calls that give memory back are not counted.
void pretend_fail(int countdown, int status);
int pretend_countdown();
// Every call fails with this from now on; 0 ends that.
void pretend_lose_context(int status);

size_t pretend_bytes_held();
// Allocations, pages, mappings, reservations, pools and events.
size_t pretend_objects();
size_t pretend_events_recorded();
size_t pretend_synchronizations();
}

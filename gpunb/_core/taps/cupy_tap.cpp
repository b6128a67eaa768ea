// Reports CuPy's device memory to the ledger. Everything here runs with the GIL.
//
// An AllocatorTap wraps an allocator and sees its allocations. Frees are seen by wrapping `tp_dealloc`
// of the memory objects' types, so what CuPy hands out stays exactly as it was. A block's key is the
// address of its memory object.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>
#include <utility>

#include "bindings.h"
#include "ledger/active.h"
#include "taps/caller.h"
#include "taps/cupy_abi.h"

namespace nb = nanobind;

using namespace gpunb::cupy_abi;

namespace gpunb {
namespace {

// A pool is asked what it holds after a block this large, and whenever it must have grown.
constexpr Bytes kLargeBlock = 1 << 20;

// Which pool a memory object belongs to: its own pool's weak reference or else its type, and its device.
using RouteKey = std::pair<PyObject*, int>;

struct Route {
  int pool = -1;                  // -1 leaves the block out
  PyObject* read_held = nullptr;  // owned; null for memory that has no cache
};

// What each allocation needs comes first, in two cache lines.
struct alignas(64) State {
  PyObject* source = nullptr;  // owned; null while recording is off
  // While a call is under way, a pool's own counter and the ledger may rightly differ.
  uint64_t calls_begun = 0, calls_ended = 0;
  PyTypeObject *pointer_type, *pooled_type;
  CurrentStream current_stream;
  Field<PyObject*> memory, pool;
  Field<intptr_t> address;
  Field<Bytes> size;
  Field<int> device;
  RouteKey last_key{nullptr, 0};
  Route last_route;

  std::map<RouteKey, Route>& routes = *new std::map<RouteKey, Route>;  // owns its keys' objects
};

State state;

// There is no pooled memory to learn from until the user's code has made some.
[[gnu::noinline]] void locate_pool_field(PyObject* pooled) noexcept try {
  nb::error_scope pending_error;
  state.pool = {pooled, nb::getattr(pooled, "pool").ptr()};
} catch (const std::exception&) {
  state.pooled_type = nullptr;  // its blocks are then recorded as a custom allocator's
}

RouteKey route_key(PyObject* memory) {
  PyTypeObject* type = Py_TYPE(memory);
  if (type == state.pooled_type && !state.pool.is_located()) locate_pool_field(memory);
  return {type == state.pooled_type ? state.pool(memory) : (PyObject*)type, state.device(memory)};
}

const Route* find_route(RouteKey key) {
  if (key != state.last_key) {
    auto found = state.routes.find(key);
    if (found == state.routes.end()) return nullptr;
    std::tie(state.last_key, state.last_route) = *found;
  }
  return &state.last_route;
}

// A block from before recording began: its pool's counter is about to drop.
[[gnu::noinline]] void note_untracked_free(PyObject* memory) {
  if (Py_TYPE(memory) != state.pooled_type || !state.address(memory)) return;
  const Route* route = find_route(route_key(memory));
  if (!route || route->pool < 0) return;
  const Bytes size = state.size(memory);
  record([&](Ledger& ledger) { ledger.release_untracked(route->pool, size); });
}

// A slot gets no closure, so each wrapped type has a function of its own.
constexpr size_t kMaxTypes = 16;
std::array<destructor, kMaxTypes> original_deallocs;
size_t wrapped_types = 0;

template <size_t Index>
void dealloc_memory(PyObject* memory) {
  ++state.calls_begun;
  if (state.source) {
    bool known = false;
    record([&](Ledger& ledger) { known = ledger.release(uintptr_t(memory)).has_value(); });
    if (!known) note_untracked_free(memory);
  }
  original_deallocs[Index](memory);
  ++state.calls_ended;
}

template <size_t... Index>
constexpr std::array<destructor, kMaxTypes> make_deallocs(std::index_sequence<Index...>) {
  return {dealloc_memory<Index>...};
}

// For good, since memory objects outlive recording. With recording off it only forwards.
void watch_frees(nb::type_object memory_type) {
  static constexpr auto kDeallocs = make_deallocs(std::make_index_sequence<kMaxTypes>());
  auto* type = reinterpret_cast<PyTypeObject*>(memory_type.ptr());
  if (std::find(kDeallocs.begin(), kDeallocs.end(), type->tp_dealloc) != kDeallocs.end()) return;
  if (wrapped_types == kMaxTypes) throw std::runtime_error("more than 16 types of CuPy memory");
  original_deallocs[wrapped_types] = type->tp_dealloc;
  type->tp_dealloc = kDeallocs[wrapped_types++];
}

// The functions below return false with a Python error set. The source catches its own faults, so
// that is an interrupt, which has to reach the user.

[[gnu::noinline]] bool note_held(Route route) {
  Py_INCREF(route.read_held);
  PyObject* held = PyObject_CallNoArgs(route.read_held);
  Py_DECREF(route.read_held);
  if (!held) return false;
  const Bytes bytes = PyLong_AsSsize_t(held);
  Py_DECREF(held);
  record([&](Ledger& ledger) { ledger.set_held(route.pool, bytes); });
  return true;
}

[[gnu::noinline]] bool ask_for_route(PyObject* memory, RouteKey key) {
  nb::object source = nb::borrow(state.source);
  return nb::steal(PyObject_CallMethod(source.ptr(), "add_route", "OO", memory, key.first)).is_valid();
}

bool note_allocation(PyObject* pointer) {
  if (!PyObject_TypeCheck(pointer, state.pointer_type)) return true;
  PyObject* memory = state.memory(pointer);
  const Bytes size = memory == Py_None ? 0 : state.size(memory);
  if (size <= 0) return true;
  const RouteKey key = route_key(memory);
  const Route* found = find_route(key);
  if (!found) {
    if (!ask_for_route(memory, key)) return false;
    found = find_route(key);
  }
  if (!found || found->pool < 0) return true;
  const Route route = *found;
  const intptr_t stream = state.current_stream(key.second);
  if (stream == -1) PyErr_Clear();
  const Origin origin = caller(stream);
  bool grew = false;
  record([&](Ledger& ledger) { grew = ledger.allocate(route.pool, uintptr_t(memory), size, origin); });
  // CuPy's stream look-up can let another thread in, which may have removed the route.
  if (route.read_held && (grew || size >= kLargeBlock) && (found = find_route(key))) return note_held(*found);
  return true;
}

[[gnu::noinline]] void note_failure(PyObject* allocator, PyObject* size) {
  nb::error_scope users_error;
  nb::object source = nb::borrow(state.source);
  Py_XDECREF(PyObject_CallMethod(source.ptr(), "note_failure", "OO", allocator, size));
}

struct AllocatorTap {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* allocator;
};

PyObject* call_tap(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  PyObject* allocator = reinterpret_cast<AllocatorTap*>(self)->allocator;
  ++state.calls_begun;
  PyObject* pointer = PyObject_Vectorcall(allocator, args, count, keywords);
  if (state.source) {
    if (!pointer && PyVectorcall_NARGS(count) && PyErr_ExceptionMatches(PyExc_MemoryError))
      note_failure(allocator, args[0]);
    if (pointer && !note_allocation(pointer)) Py_CLEAR(pointer);
  }
  ++state.calls_ended;
  return pointer;
}

PyObject* new_tap(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* allocator;
  if (!PyArg_ParseTuple(args, "O", &allocator)) return nullptr;
  auto* tap = reinterpret_cast<AllocatorTap*>(type->tp_alloc(type, 0));
  if (!tap) return nullptr;
  tap->vectorcall = call_tap;
  tap->allocator = Py_NewRef(allocator);
  return reinterpret_cast<PyObject*>(tap);
}

void dealloc_tap(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_DECREF(reinterpret_cast<AllocatorTap*>(self)->allocator);
  type->tp_free(self);
  Py_DECREF(type);
}

// Code that inspects an allocator, say for `__self__`, finds the wrapped one's attributes.
PyObject* get_tap_attribute(PyObject* self, PyObject* name) {
  PyObject* value = PyObject_GenericGetAttr(self, name);
  if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
  PyErr_Clear();
  return PyObject_GetAttr(reinterpret_cast<AllocatorTap*>(self)->allocator, name);
}

nb::object make_tap_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(AllocatorTap, vectorcall), READONLY, nullptr},
      {"allocator", T_OBJECT_EX, offsetof(AllocatorTap, allocator), READONLY, nullptr},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, (void*)new_tap},
                                {Py_tp_dealloc, (void*)dealloc_tap},
                                {Py_tp_call, (void*)PyVectorcall_Call},
                                {Py_tp_getattro, (void*)get_tap_attribute},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"gpunb._core.native.AllocatorTap", sizeof(AllocatorTap), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE,
                             slots};
  nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type.is_valid()) throw nb::python_error();
  return type;
}

void remove_route(RouteKey key) {
  auto entry = state.routes.extract(key);
  if (!entry) return;
  state.last_key = {nullptr, 0};
  Py_DECREF(key.first);
  Py_XDECREF(entry.mapped().read_held);
}

void set_route(nb::handle owner, int device, int pool, nb::handle read_held) {
  remove_route({owner.ptr(), device});
  state.routes[{owner.inc_ref().ptr(), device}] = {pool,
                                                   read_held.is_none() ? nullptr : read_held.inc_ref().ptr()};
}

// Skipped if another thread is inside CuPy's allocator, or gets there while the counter is read.
void reconcile(PoolId pool, nb::handle read_used) {
  const uint64_t calls = state.calls_ended;
  nb::object used = read_used();
  if (used.is_none() || state.calls_begun != calls) return;
  const Bytes bytes = nb::cast<Bytes>(used);
  record([&](Ledger& ledger) { ledger.reconcile(pool, bytes); });
}

// The key, address and size of each live block of a pool that this tap feeds. A memory object leaves
// the ledger before it dies, and cannot do so while this thread has the GIL.
std::vector<std::tuple<uintptr_t, intptr_t, Bytes>> live_blocks(PoolId pool) {
  std::vector<std::tuple<uintptr_t, intptr_t, Bytes>> blocks;
  const auto is_fed = [&](const auto& entry) { return entry.second.pool == pool; };
  if (std::none_of(state.routes.begin(), state.routes.end(), is_fed)) return blocks;
  record([&](Ledger& ledger) {
    ledger.blocks().for_each([&](const Block& block) {
      if (block.pool == pool) blocks.emplace_back(block.key, state.address((PyObject*)block.key), block.size);
    });
  });
  return blocks;
}

void stop() {
  Py_CLEAR(state.source);
  while (!state.routes.empty()) remove_route(state.routes.begin()->first);
}

void start(nb::handle source, nb::handle memory_module, nb::handle stream_module) {
  stop();
  const auto [memory, pointer] = Samples(memory_module);
  const nb::object pooled = memory_module.attr("PooledMemory");
  state.pointer_type = Py_TYPE(pointer.ptr());
  state.pooled_type = reinterpret_cast<PyTypeObject*>(pooled.ptr());
  state.address = {memory, Samples::kAddress};
  state.size = {memory, Samples::kSize};
  state.device = {memory, Samples::kDevice};
  state.memory = {pointer, memory.ptr()};
  state.current_stream = CurrentStream(stream_module);
  watch_frees(nb::borrow<nb::type_object>(pooled));
  state.source = source.inc_ref().ptr();
}

}  // namespace

void bind_cupy_tap(nb::module_& module) {
  module.attr("AllocatorTap") = make_tap_type();
  module.def("tap_cupy", start);
  module.def("untap_cupy", stop);
  module.def("watch_cupy_frees", watch_frees);
  module.def("set_cupy_route", set_route, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("remove_cupy_route", [](nb::handle owner, int device) { remove_route({owner.ptr(), device}); });
  module.def("cupy_blocks", live_blocks);
  module.def("reconcile_cupy", reconcile);
  module.def("cupy_calls_under_way", [] { return state.calls_begun - state.calls_ended; });
}

}  // namespace gpunb

#include "taps/torch_stack.h"

#include <pthread.h>

#include <stdexcept>
#include <utility>

#include "ledger/active.h"
#include "taps/caller.h"
#include "taps/slots.h"

namespace gpunb::torch_stack {
namespace {

// Each reads a variable of the calling thread's.
bool (*is_grad_enabled)();
int (*current_graph_task)();  // -1 outside a backward pass

struct ThreadState {
  struct Pass {
    uintptr_t model;
    uint64_t first_allocation;
  } pass;
  bool is_casting;
};

thread_local ThreadState thread_state;

// Like `at::Tensor`, it is returned through memory that the caller gives.
struct OpaqueTensor {
  void* implementation;
  ~OpaqueTensor() {}
};

OpaqueTensor (*original_cast)(int8_t, const void*, int8_t);

// Inside an operation autocast looks switched off, so its casts are known by this call alone.
OpaqueTensor autocast(int8_t type, const void* tensor, int8_t device_type) {
  struct Casting {
    bool before = std::exchange(thread_state.is_casting, true);
    ~Casting() { thread_state.is_casting = before; }
  } casting;
  return original_cast(type, tensor, device_type);
}

Redirect& cast_redirect = *new Redirect(
    "libtorch_cpu.so", "_ZN2at8autocast11cached_castEN3c1010ScalarTypeERKNS_6TensorENS1_10DeviceTypeE",
    (void*)autocast);

PyMethodDef* backward_method = nullptr;
PyCFunction original_backward = nullptr;

// The calls of `backward()` that are under way. The GIL guards the list.
std::vector<Origin>& backward_calls = *new std::vector<Origin>;
// Their site and thread, for autograd's own threads. The site is unknown if the calls differ in it.
std::atomic<uint64_t> backward_origin{0};

void publish_backward_calls() {
  const Origin first = backward_calls.empty() ? Origin{} : backward_calls.front();
  const auto agrees = [&](const Origin& each) { return each.site == first.site; };
  const bool all_agree = std::all_of(backward_calls.begin(), backward_calls.end(), agrees);
  backward_origin = uint64_t{first.thread} << 32 | (all_agree ? first.site : kUnknownSite);
}

bool is_in_backward() { return backward_origin.load(std::memory_order_relaxed) && current_graph_task() >= 0; }

PyObject* run_backward(PyObject* engine, PyObject* args, PyObject* keywords) {
  const auto run = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void*>(original_backward));
  // Checkpointing starts passes within a pass.
  if (is_in_backward()) return run(engine, args, keywords);
  const Origin origin = gpunb::caller();
  try {
    backward_calls.push_back(origin);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  publish_backward_calls();
  record([](Ledger& ledger) { ledger.begin_backward(); });
  PyObject* result = run(engine, args, keywords);
  const auto is_this = [&](const Origin& each) { return each.thread == origin.thread; };
  backward_calls.erase(std::remove_if(backward_calls.begin(), backward_calls.end(), is_this),
                       backward_calls.end());
  publish_backward_calls();
  // A pass that makes a graph of its own, as for a gradient penalty, is a part of the step and not its end.
  constexpr int kCreateGraph = 3;
  const bool ends_step =
      result && (PyTuple_GET_SIZE(args) <= kCreateGraph || PyTuple_GET_ITEM(args, kCreateGraph) != Py_True);
  if (backward_calls.empty()) record([&](Ledger& ledger) { ledger.end_backward(ends_step); });
  return result;
}

struct Stack {
  GpunbFrame *innermost = nullptr, *user = nullptr;
  uintptr_t module = 0, outermost_module = 0;
  uint64_t path = 0;
  Phase phase = Phase::kNone;
  bool is_kv_cache = false;
  // The innermost of kCheckpoint and kBackward.
  Mark autograd = Mark::kNone;

  // The innermost phase wins.
  void enter(Phase outer) { phase = phase == Phase::kNone ? outer : phase; }
};

// False once the frames further out have nothing to add.
bool note_mark(Stack& stack, GpunbFrame* frame, Mark mark, bool in_backward) {
  if (stack.autograd == Mark::kNone && (mark == Mark::kCheckpoint || mark == Mark::kBackward))
    stack.autograd = mark;
  switch (mark) {
    case Mark::kNone:
      break;
    case Mark::kTopLevel:
      return !stack.user;
    case Mark::kModuleCall:
      stack.enter(Phase::kForward);
      if (PyObject* module = gpunb_first_variable(frame)) {
        stack.outermost_module = uintptr_t(module);
        if (!stack.module && stack.phase == Phase::kForward) stack.module = module_tag(module);
      }
      break;
    case Mark::kCheckpoint:
      if (in_backward) stack.user = nullptr;
      [[fallthrough]];
    case Mark::kForward:
      stack.enter(Phase::kForward);
      break;
    case Mark::kBackward:
      stack.enter(Phase::kBackward);
      break;
    case Mark::kBuiltInStep:
      stack.enter(stack.user ? Phase::kForward : Phase::kOptimiser);
      break;
    case Mark::kOptimiser:
      stack.enter(Phase::kOptimiser);
      break;
    case Mark::kConstruction:
      stack.enter(Phase::kConstruction);
      break;
    case Mark::kKvCache:
      stack.is_kv_cache = true;
      break;
    case Mark::kGeneration:
      // Users give that name to all kinds of functions, so theirs count only above a forward pass.
      if (stack.phase == Phase::kForward || (stack.phase == Phase::kNone && !stack.user))
        stack.phase = Phase::kGeneration;
  }
  return true;
}

Stack walk(PyThreadState* thread, bool in_backward) {
  Stack stack{gpunb_innermost_frame(thread)};
  for (GpunbFrame* frame = stack.innermost; frame; frame = gpunb_calling_frame(frame)) {
    const sites::Instruction running = sites::running_in(frame);
    if (!running.is_notable()) continue;
    stack.path = sites::extend_path(stack.path, running.bits());
    if (running.is_users() && !stack.user) stack.user = frame;
    if (!note_mark(stack, frame, running.mark(), in_backward)) break;
  }
  return stack;
}

// Two calls of one model may have nothing between them. The second shows by repeating the first's
// first allocation.
bool begins_forward_pass(const Stack& stack, Bytes size) {
  ThreadState::Pass& pass = thread_state.pass;
  const uint64_t allocation = sites::extend_path(sites::extend_path(stack.path, stack.module), size);
  if (stack.outermost_module == pass.model && allocation != pass.first_allocation) return false;
  pass = {stack.outermost_module, allocation};
  return pass.model;
}

template <class Function>
void find(Function*& function, const char* symbol) {
  void* found = Redirect::find_symbol("libtorch_cpu.so", symbol);
  if (!found) throw std::runtime_error(std::string("this build of PyTorch has no ") + symbol);
  function = reinterpret_cast<Function*>(found);
}

}  // namespace

Caller caller(Bytes size) noexcept {
  const bool in_backward = is_in_backward();
  const OwnThread thread;
  Stack stack = thread.state() ? walk(thread.state(), in_backward) : Stack{};
  stack.enter(in_backward ? Phase::kBackward : Phase::kOther);
  const bool has_grad = is_grad_enabled();
  // A compiled backward pass calls modules too. Only recomputation is a forward pass.
  if (in_backward && !has_grad && stack.autograd != Mark::kCheckpoint) {
    stack.phase = Phase::kBackward;
    stack.module = 0;
  }

  Caller caller{{}, {stack.phase}};
  caller.origin.module = stack.module;
  const uint64_t backward = in_backward ? backward_origin.load(std::memory_order_relaxed) : 0;
  caller.origin.thread = in_backward ? backward >> 32 : thread.id();
  caller.origin.site =
      in_backward && !stack.user ? SiteId(backward) : sites::of_stack(stack.innermost, stack.user);
  caller.work.flags = (stack.is_kv_cache ? Work::kKvCache : 0) | (has_grad ? Work::kGradEnabled : 0) |
                      (thread_state.is_casting ? Work::kAutocast : 0);
  caller.work.begins_forward_pass = !in_backward && begins_forward_pass(stack, size);
  return caller;
}

void attach(PyObject* method) {
  if (!original_backward) {
    pthread_atfork(nullptr, nullptr, [] {
      backward_calls.clear();
      publish_backward_calls();
    });
  }
  find(is_grad_enabled, "_ZN3c108GradMode10is_enabledEv");
  find(current_graph_task, "_ZN5torch8autograd25get_current_graph_task_idEv");
  const auto* descriptor = reinterpret_cast<PyMethodDescrObject*>(method);
  if (!Py_IS_TYPE(method, &PyMethodDescr_Type) ||
      descriptor->d_method->ml_flags != (METH_VARARGS | METH_KEYWORDS))
    throw std::runtime_error("PyTorch's run_backward is not the method that it used to be");
  detach();
  cast_redirect.apply(original_cast);
  // A wrapper in Python would show in tracebacks, and be traced by `torch.compile`.
  backward_method = descriptor->d_method;
  original_backward = std::exchange(backward_method->ml_meth,
                                    reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_backward)));
}

void detach() {
  cast_redirect.undo();
  if (backward_method) std::exchange(backward_method, nullptr)->ml_meth = original_backward;
}

}  // namespace gpunb::torch_stack

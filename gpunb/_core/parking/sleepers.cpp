// Reads the stack of a sleeping thread that was started from C++, or pauses the thread.
//
// Such a thread has no switch of its own, so both are done in a signal's handler. That acts only if it finds
// the thread in the system call where it was seen asleep, and so never with the lock of `malloc` held.
#include <execinfo.h>
#include <nanobind/stl/vector.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

constexpr int kMaxFrames = 64, kAnswerSeconds = 5;

// A thread that is paused frees its request when it goes on. Otherwise the sender does.
struct Request {
  Request(uintptr_t asleep_at, bool pauses) : asleep_at(asleep_at), pauses(pauses) {
    sem_init(&answered, 0, 0);
    sem_init(&released, 0, 0);
  }

  const uintptr_t asleep_at;
  const bool pauses;
  sem_t answered, released;
  bool was_asleep = false;
  int depth = 0;
  void* frames[kMaxFrames];
};

uintptr_t program_counter(const ucontext_t& context) {
#ifdef __aarch64__
  return context.uc_mcontext.pc;
#else
  return context.uc_mcontext.gregs[REG_RIP];
#endif
}

void answer(int, siginfo_t* signal, void* context) {
  if (signal->si_code != SI_QUEUE || signal->si_pid != getpid()) return;
  const int saved_errno = errno;
  auto* request = static_cast<Request*>(signal->si_value.sival_ptr);
  request->was_asleep = program_counter(*static_cast<ucontext_t*>(context)) == request->asleep_at;
  const bool stays = request->was_asleep && request->pauses;
  if (request->was_asleep && !stays) request->depth = backtrace(request->frames, kMaxFrames);
  sem_post(&request->answered);
  if (stays) {
    TEMP_FAILURE_RETRY(sem_wait(&request->released));
    delete request;
  }
  errno = saved_errno;
}

// The handler stays for good: a signal that came late would otherwise end the process.
int sleeper_signal() {
  static const int number = [] {
    void* frame;
    backtrace(&frame, 1);  // The first call loads the unwinder, which a handler must not do.
    for (int candidate = SIGRTMAX - 2; candidate >= SIGRTMIN; --candidate) {
      struct sigaction action{};
      if (sigaction(candidate, nullptr, &action) || action.sa_handler != SIG_DFL) continue;
      action.sa_sigaction = answer;
      action.sa_flags = SA_SIGINFO | SA_RESTART;
      if (!sigaction(candidate, &action, nullptr)) return candidate;
    }
    throw std::runtime_error("every real-time signal is taken");
  }();
  return number;
}

bool is_answered(Request& request, pid_t thread) {
  // The unwinder may need the loader's lock, whose holder may be waiting for the GIL.
  const nb::gil_scoped_release unlocked;
  for (const time_t end = time(nullptr) + kAnswerSeconds; time(nullptr) < end; usleep(20)) {
    if (!sem_trywait(&request.answered)) return true;
    if (syscall(SYS_tgkill, getpid(), thread, 0)) break;
  }
  return false;
}

// Null unless the signal has found the thread asleep.
std::unique_ptr<Request> send(pid_t thread, uintptr_t asleep_at, bool pauses) {
  siginfo_t signal{};
  signal.si_signo = sleeper_signal();
  signal.si_code = SI_QUEUE;
  signal.si_pid = getpid();
  auto request = std::make_unique<Request>(asleep_at, pauses);
  signal.si_value.sival_ptr = request.get();
  if (syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, signal.si_signo, &signal)) return nullptr;
  if (!is_answered(*request, thread)) {
    sem_post(&request.release()->released);  // The signal may still come, so the request is left to it.
    return nullptr;
  }
  return request->was_asleep ? std::move(request) : nullptr;
}

std::vector<uintptr_t> stack_of_sleeper(pid_t thread, uintptr_t asleep_at) {
  std::vector<uintptr_t> stack;
  if (const auto request = send(thread, asleep_at, false)) {
    for (int index = 0; index < request->depth; ++index) {
      const auto address = uintptr_t(request->frames[index]);
      if (address == asleep_at || !stack.empty()) stack.push_back(address);  // The handler's come first.
    }
  }
  return stack;
}

// Gives the function that lets the thread go on, or None.
nb::object pause_sleeper(pid_t thread, uintptr_t asleep_at) {
  Request* const request = send(thread, asleep_at, true).release();
  if (!request) return nb::none();
  return nb::cpp_function([paused = std::make_shared<Request*>(request)] {
    if (*paused) sem_post(&std::exchange(*paused, nullptr)->released);
  });
}

}  // namespace

void bind_sleepers(nb::module_& module) {
  module.def("sleeper_signal", sleeper_signal);
  module.def("stack_of_sleeper", stack_of_sleeper);
  module.def("pause_sleeper", pause_sleeper);
}

}  // namespace gpunb

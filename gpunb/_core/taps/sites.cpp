#include "taps/sites.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <string_view>
#include <tuple>

#include "taps/frames.h"

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

namespace gpunb::sites {
namespace {

enum class Owner { kUser, kLibrary, kHidden };

// Hangs off a code object, and dies with it.
struct CodeNotes {
  Owner owner;
  std::map<std::pair<SiteId, int>, SiteId> sites;  // by parent and instruction
};

// What is known of an instruction. A kernel launch between two allocations empties the processor's
// caches, so the usual case must touch little: a frame, and one of these.
struct Recent {
  const void* instruction;
  SiteId site;     // kNotUsers for a line that is not the user's
  uint32_t epoch;  // a code object's death starts a new one, as its addresses may be reused
};

constexpr SiteId kNotUsers = -1;

struct StoredSite {
  SiteId parent;
  int line;
  const std::string *file, *function;
};

struct Tables {
  std::vector<std::string> libraries;
  std::string own;
  std::set<std::string, std::less<>> names;
  std::vector<StoredSite> sites{{kUnknownSite, 0, nullptr, nullptr}};
  // The function is no part of the key: a comprehension belongs to the line that it stands on.
  std::map<std::tuple<SiteId, std::string_view, int>, SiteId> ids;
};

// Never destroyed: other threads may still allocate while the process exits.
Tables& tables = *new Tables;
Py_ssize_t notes_index = -1;
int frames_wanted = 0;
uint32_t epoch = 1;
std::array<Recent, 1024> recent;

// Keeps an exception that is on its way out of the user's code from being replaced or cleared.
class ErrorStash {
 public:
  ErrorStash() { PyErr_Fetch(&type_, &value_, &traceback_); }
  ~ErrorStash() { PyErr_Restore(type_, value_, traceback_); }

 private:
  PyObject *type_, *value_, *traceback_;
};

std::string utf8(PyObject* text) {
  ErrorStash stash;
  PyObject* bytes = PyUnicode_AsEncodedString(text, "utf-8", "replace");
  std::string result = bytes ? PyBytes_AS_STRING(bytes) : "";
  Py_XDECREF(bytes);
  return result;
}

Owner owner_of(const std::string& file) {
  auto starts_with = [&](const std::string& prefix) { return file.compare(0, prefix.size(), prefix) == 0; };
  if (starts_with(tables.own) || starts_with("<frozen importlib")) return Owner::kHidden;
  // Cython adds frames to tracebacks, under paths relative to where the library was built.
  if (file[0] != '/' &&
      (file.find(".pyx") != file.npos || file.find(".pxi") != file.npos || file.find(".pxd") != file.npos))
    return Owner::kLibrary;
  const bool installed =
      file.find("/site-packages/") != file.npos || file.find("/dist-packages/") != file.npos;
  return installed || std::any_of(tables.libraries.begin(), tables.libraries.end(), starts_with)
             ? Owner::kLibrary
             : Owner::kUser;
}

[[gnu::noinline]] CodeNotes& add_notes(PyCodeObject* code) {
  auto notes = std::make_unique<CodeNotes>();
  notes->owner = owner_of(utf8(code->co_filename));
  ErrorStash stash;
  if (PyUnstable_Code_SetExtra((PyObject*)code, notes_index, notes.get()) < 0) throw std::bad_alloc();
  return *notes.release();
}

CodeNotes& notes_of(PyCodeObject* code) {
  void* notes = nullptr;
  PyUnstable_Code_GetExtra((PyObject*)code, notes_index, &notes);
  return notes ? *static_cast<CodeNotes*>(notes) : add_notes(code);
}

SiteId intern(SiteId parent, const std::string& file, int line, const std::string& function_name) {
  if (auto known = tables.ids.find({parent, file, line}); known != tables.ids.end()) return known->second;
  if (tables.sites.size() >= kMaxSites) return parent;
  const std::string& stored_file = *tables.names.insert(file).first;
  const std::string& function = *tables.names.insert(function_name).first;
  tables.sites.push_back({parent, line, &stored_file, &function});
  return tables.ids[{parent, stored_file, line}] = tables.sites.size() - 1;
}

SiteId site_of(GpunbFrame* frame, SiteId parent) {
  PyCodeObject* code = gpunb_code(frame);
  if (!code) return parent;
  const int instruction = gpunb_instruction(frame);
  auto [entry, is_new] = notes_of(code).sites.try_emplace({parent, instruction}, parent);
  if (is_new) {
    const int line = std::max(PyCode_Addr2Line(code, instruction * 2), 0);
    entry->second = intern(parent, utf8(code->co_filename), line, utf8(code->co_qualname));
  }
  return entry->second;
}

Owner owner_of(GpunbFrame* frame) {
  PyCodeObject* code = gpunb_code(frame);
  return code ? notes_of(code).owner : Owner::kHidden;
}

[[gnu::noinline]] SiteId look_up(GpunbFrame* frame, Recent& entry) {
  if (!gpunb_code(frame)) return kNotUsers;
  const SiteId site = owner_of(frame) == Owner::kUser ? site_of(frame, kUnknownSite) : kNotUsers;
  entry = {gpunb_instruction_address(frame), site, epoch};
  return site;
}

SiteId users_site(GpunbFrame* frame) {
  const void* instruction = gpunb_instruction_address(frame);
  Recent& entry = recent[uintptr_t(instruction) * 0x9E3779B97F4A7C15 >> 54];
  return entry.instruction == instruction && entry.epoch == epoch ? entry.site : look_up(frame, entry);
}

// Extends `site`, the line of the frame `user`, by the library frames that it has called.
[[gnu::noinline]] SiteId descend(SiteId site, GpunbFrame* innermost, GpunbFrame* user) {
  std::array<GpunbFrame*, kMaxDepth> outermost;
  size_t depth = 0;
  for (GpunbFrame* frame = innermost; frame != user; frame = gpunb_calling_frame(frame)) {
    if (owner_of(frame) == Owner::kLibrary) outermost[depth++ % kMaxDepth] = frame;
  }
  for (size_t step = 1; step <= std::min(depth, kMaxDepth); ++step) {
    site = site_of(outermost[(depth - step) % kMaxDepth], site);
  }
  return site;
}

void forget_notes(void* notes) {
  if (notes && ++epoch == 0) recent = {};
  delete static_cast<CodeNotes*>(notes);
}

}  // namespace

void configure(std::vector<std::string> libraries, std::string own) {
  if (notes_index < 0) notes_index = PyUnstable_Eval_RequestCodeExtraIndex(forget_notes);
  tables.libraries = std::move(libraries);
  tables.own = std::move(own);
}

void want_frames(int change) { frames_wanted += change; }

SiteId current(PyThreadState* thread) noexcept try {
  if (notes_index < 0) return kUnknownSite;
  GpunbFrame* const innermost = gpunb_innermost_frame(thread);
  for (GpunbFrame* frame = innermost; frame; frame = gpunb_calling_frame(frame)) {
    const SiteId site = users_site(frame);
    if (site != kNotUsers)
      return frames_wanted && site && frame != innermost ? descend(site, innermost, frame) : site;
  }
  return innermost ? site_of(innermost, kUnknownSite) : kUnknownSite;
} catch (const std::bad_alloc&) {
  return kUnknownSite;
}

SiteId at(SiteId parent, const std::string& file, int line, const std::string& function) {
  return owner_of(file) == Owner::kHidden ? parent : intern(parent, file, line, function);
}

bool is_users(const std::string& file) { return owner_of(file) == Owner::kUser; }

Site describe(SiteId id) {
  const StoredSite& site = tables.sites.at(id);
  return id == kUnknownSite ? Site{} : Site{site.parent, *site.file, *site.function, site.line};
}

}  // namespace gpunb::sites

#pragma once

#include <Python.h>

#include <string>
#include <vector>

#include "ledger/types.h"

// Where in the user's code an allocation comes from. Everything here needs the GIL, runs no Python
// code, and keeps no Python object alive.
namespace gpunb::sites {

// Past this many, new lines are booked to kUnknownSite.
constexpr size_t kMaxSites = 1 << 17;
// Of the library frames under a user's line, this many of the outermost are kept.
constexpr size_t kMaxDepth = 32;

// A line of source. A library's line has the line that called it as its parent.
struct Site {
  SiteId parent;  // kUnknownSite for a user's line
  std::string file, function;
  int line;
};

// Files that start with one of `libraries`, or lie in any site-packages, are not the user's.
// Those that start with `own`, and the import machinery, are left out altogether.
void configure(std::vector<std::string> libraries, std::string own);

// While more calls have passed +1 than -1, sites include the library frames under the user's line.
void want_frames(int change);

// The innermost line outside libraries or, if the thread has none, its innermost line.
SiteId current(PyThreadState* thread) noexcept;

// For a stack that a library has recorded itself.
SiteId at(SiteId parent, const std::string& file, int line, const std::string& function);

bool is_users(const std::string& file);

Site describe(SiteId site);

}  // namespace gpunb::sites

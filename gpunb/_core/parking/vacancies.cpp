// Keeps free the addresses and the file descriptors that the driver gives up when a process is parked.
//
// A restore maps over those addresses whatever is there by then, such as a thread's stack or Python's
// objects. So placeholders fill them in between. This is native because no thread may allocate from the
// driver's unmapping until they are in place: it holds the GIL throughout, and does not allocate.
#include <fcntl.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace gpunb {
namespace {

struct AddressRange {
  uintptr_t start, end;
};

// Calls `visit` with each range in an open /proc/self/maps, lowest first.
template <class Visit>
void each_mapping(int maps, Visit visit) {
  char buffer[8192];
  uintptr_t ends[2] = {};
  int field = 0;
  lseek(maps, 0, SEEK_SET);
  for (ssize_t count; (count = TEMP_FAILURE_RETRY(read(maps, buffer, sizeof buffer))) > 0;) {
    for (const char* at = buffer; at < buffer + count; ++at) {
      if (*at == '\n') {
        visit(AddressRange{ends[0], ends[1]});
        ends[0] = ends[1] = field = 0;
      } else if (field < 2 && (*at == '-' || *at == ' ')) {
        ++field;
      } else if (field < 2) {
        ends[field] = ends[field] * 16 + (*at <= '9' ? *at - '0' : *at - 'a' + 10);
      }
    }
  }
}

class Vacancies {
 public:
  Vacancies() : maps_(open("/proc/self/maps", O_RDONLY | O_CLOEXEC)) {
    if (maps_ < 0) throw std::system_error(errno, std::generic_category(), "/proc/self/maps");
  }
  Vacancies(const Vacancies&) = delete;
  ~Vacancies() { close(maps_); }

  // Calls `step`, and then fills what that has unmapped, and those of `files` that it has closed.
  nb::object fill_after(nb::callable step, const std::vector<int>& files) {
    size_t count = 0;
    each_mapping(maps_, [&](AddressRange) { ++count; });
    std::vector<AddressRange> before, after;
    for (auto* each : {&before, &after, &ranges_}) each->reserve(4 * count + kSpareRanges);
    each_mapping(maps_, [&](AddressRange range) { before.push_back(range); });
    for (int file : files) {
      if (is_open(file)) files_.push_back(file);
    }

    nb::object result = step();

    each_mapping(maps_, [&](AddressRange range) { after.push_back(range); });
    auto next = after.begin();
    for (AddressRange range : before) {
      while (range.start < range.end) {
        while (next != after.end() && next->end <= range.start) ++next;
        const uintptr_t gap_end = next == after.end() ? range.end : std::min(next->start, range.end);
        if (gap_end > range.start) fill({range.start, gap_end});
        range.start = next == after.end() ? range.end : next->end;
      }
    }
    const auto stays_unfilled = [&](int file) { return is_open(file) || dup3(maps_, file, O_CLOEXEC) < 0; };
    files_.erase(std::remove_if(files_.begin(), files_.end(), stays_unfilled), files_.end());
    return result;
  }

  // Removes the placeholders, and calls `step` before anything else can take their place.
  nb::object vacate_before(nb::callable step) {
    for (AddressRange range : ranges_) munmap(reinterpret_cast<void*>(range.start), range.end - range.start);
    for (int file : files_) close(file);
    ranges_.clear();
    files_.clear();
    return step();
  }

 private:
  static constexpr size_t kSpareRanges = 65536;

  static bool is_open(int file) { return fcntl(file, F_GETFD) >= 0; }

  void fill(AddressRange range) {
    void* const wanted = reinterpret_cast<void*>(range.start);
    const size_t size = range.end - range.start;
    // Before Linux 4.17 the address is only a hint.
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    void* const given = mmap(wanted, size, PROT_NONE, kFlags, -1, 0);
    if (given == wanted) {
      ranges_.push_back(range);
    } else if (given != MAP_FAILED) {
      munmap(given, size);
    }
  }

  const int maps_;
  std::vector<AddressRange> ranges_;
  std::vector<int> files_;
};

}  // namespace

void bind_vacancies(nb::module_& module) {
  nb::class_<Vacancies>(module, "Vacancies")
      .def(nb::init<>())
      .def("fill_after", &Vacancies::fill_after)
      .def("vacate_before", &Vacancies::vacate_before);
}

}  // namespace gpunb

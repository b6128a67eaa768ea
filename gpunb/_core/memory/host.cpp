// The host's RAM. It is private and anonymous, so a forked child gets its own copy.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "memory/resource.h"

namespace gpunb::pooling {
namespace {

[[noreturn]] void fail(const char* call, int error) {
  throw Failure(error == ENOMEM ? Failure::Cause::kExhausted : Failure::Cause::kOther, error,
                std::string(call) + ": " + std::generic_category().message(error));
}

// From the C library, which is where sanitizers watch.
class HostResource final : public Resource {
 public:
  Address allocate(size_t size, size_t alignment, cu::Stream) override {
    void* memory = nullptr;
    if (const int error = posix_memalign(&memory, alignment, size)) fail("posix_memalign", error);
    return Address(memory);
  }
  void free(Address address, size_t, size_t, cu::Stream) noexcept override { std::free((void*)address); }

  bool host_can_reach() const override { return true; }
  bool device_can_reach() const override { return false; }
};

// The kernel supplies a page when it is first touched, so a page needs no handle, and opening is mapping.
class HostPages final : public PageSource {
 public:
  HostPages() {
    struct sysinfo machine = {};
    sysinfo(&machine);
    ram_and_swap_ = (size_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
  }

  size_t granule() const override { return 64 << 10; }
  // Reservations count towards `ulimit -v`, and must leave most of it to the rest of the process.
  size_t capacity() const override {
    rlimit addresses = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &addresses);
    return std::min<size_t>(ram_and_swap_, addresses.rlim_cur / 32);
  }
  // The rule by which Linux refuses one large mmap. Page by page, it would accept any amount.
  size_t available() override { return ram_and_swap_; }
  void check_room(size_t size) override {
    if (size > ram_and_swap_) fail("more than the RAM and swap", ENOMEM);
  }

  Address reserve(size_t size) override {
    const size_t padded = size + granule();
    const Address start = Address(mmap(nullptr, padded, PROT_NONE, kFlags, -1, 0));
    if (start == Address(MAP_FAILED)) fail("mmap", errno);
    const Address aligned = round_up(start, granule());
    unreserve(start, aligned - start);
    unreserve(aligned + size, start + padded - aligned - size);
    return aligned;
  }
  void unreserve(Address address, size_t size) noexcept override {
    if (size) munmap((void*)address, size);
  }

  Handle create(size_t) override { return 0; }
  void destroy(Handle) noexcept override {}
  void map(Address, size_t, Handle) override {}

  void open(Address address, size_t size) override {
    if (mprotect((void*)address, size, PROT_READ | PROT_WRITE)) fail("mprotect", errno);
    // As NumPy does for its own large arrays.
    if (size >= 4 * kMiB) madvise((void*)address, size, MADV_HUGEPAGE);
  }

  void unmap(Address address, size_t size) override {
    if (mmap((void*)address, size, PROT_NONE, kFlags | MAP_FIXED, -1, 0) == MAP_FAILED) fail("mmap", errno);
  }

 private:
  static constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  size_t ram_and_swap_;
};

}  // namespace

std::unique_ptr<Resource> make_host_resource() { return std::make_unique<HostResource>(); }
std::unique_ptr<PageSource> make_host_pages() { return std::make_unique<HostPages>(); }

}  // namespace gpunb::pooling

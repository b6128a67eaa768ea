// The pool core as Python sees it; native.pyi says what each call gives.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <map>

#include "bindings.h"
#include "pool_python/bound_pool.h"

namespace nb = nanobind;

using namespace gpunb::pooling;

namespace gpunb {
namespace {

// Frees its block when released or dropped. It keeps the pool alive until then.
class OwnedLease {
 public:
  OwnedLease(BoundPool& pool, nb::handle owner, Lease lease)
      : address(lease.piece->data), pool_(pool), owner_(nb::borrow(owner)), lease_(lease) {}
  OwnedLease(OwnedLease&& other)
      : address(other.address),
        pool_(other.pool_),
        owner_(std::move(other.owner_)),
        lease_(std::exchange(other.lease_, {})) {}
  ~OwnedLease() { release(); }

  void release() {
    const nb::object owner = std::move(owner_);
    if (lease_.piece) pool_.free(std::exchange(lease_, {}));
  }

  const Address address;

 private:
  BoundPool& pool_;
  nb::object owner_;
  Lease lease_;
};

void construct(BoundPool* self, const std::string& memory_name, int ordinal, const std::string& kind,
               bool poison) {
  static const std::map<std::string, Memory> memories{{"host", Memory::kHost},
                                                      {"device", Memory::kDevice},
                                                      {"pinned", Memory::kPinned},
                                                      {"managed", Memory::kManaged}};
  static const std::map<std::string, Kind> kinds{
      {"paged", Kind::kPaged}, {"binned", Kind::kBinned}, {"cuda", Kind::kCuda}, {"none", Kind::kNone}};
  const Memory memory = memories.at(memory_name);
  Gpu* gpu = memory == Memory::kHost ? nullptr : &Gpu::at(ordinal);
  new (self) BoundPool(std::make_unique<Pool>(memory, gpu, kinds.at(kind), poison));
}

OwnedLease allocate(BoundPool& pool, nb::handle owner, size_t size, size_t alignment, cu::Stream stream,
                    nb::handle anchor) {
  const Request request{size, alignment, stream};
  const Lease lease = pool.try_allocate(request);
  return {pool, owner, lease.piece ? lease : pool.allocate(request, owner, anchor)};
}

nb::list layout(BoundPool& pool) {
  nb::list extents;
  for (const Extent& extent : without_gil([&] { return pool.pool().layout(); })) {
    nb::list parts;
    for (const Extent::Part& part : extent.parts)
      parts.append(nb::make_tuple(part.address, part.size, part.data));
    extents.append(nb::make_tuple(extent.address, extent.size, parts));
  }
  return extents;
}

void bind_pool_class(nb::module_& module) {
  const auto gauges = [](BoundPool& pool) -> const Gauges& { return pool.pool().gauges(); };
  nb::class_<BoundPool>(module, "PoolCore")
      .def("__init__", construct)
      .def("allocate", allocate, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("trim", &BoundPool::trim)
      .def("layout", layout)
      .def("largest_reusable",
           [](BoundPool& pool) { return without_gil([&] { return pool.pool().largest_reusable(); }); })
      .def("record_as", &BoundPool::record_as)
      .def_prop_ro("used", &BoundPool::used)
      .def_prop_ro("peak", &BoundPool::peak)
      .def_prop_ro("held", [=](BoundPool& pool) { return gauges(pool).held.load(); })
      .def_prop_ro("peak_held", [=](BoundPool& pool) { return gauges(pool).peak_held.load(); })
      .def_prop_ro("synchronizations", [](BoundPool& pool) { return pool.pool().synchronizations(); })
      .def_prop_ro("host_can_reach", [](BoundPool& pool) { return pool.pool().resource().host_can_reach(); })
      .def_prop_ro("device_can_reach",
                   [](BoundPool& pool) { return pool.pool().resource().device_can_reach(); })
      .def_prop_rw(
          "limit",
          [=](BoundPool& pool) {
            const size_t limit = gauges(pool).limit;
            return limit == Gauges::kNoLimit ? std::nullopt : std::optional(limit);
          },
          [](BoundPool& pool, std::optional<size_t> limit) {
            pool.pool().set_limit(limit.value_or(Gauges::kNoLimit));
          },
          nb::for_setter(nb::arg().none()));
}

}  // namespace

void bind_pool(nb::module_& module) {
  nb::exception<Failure>(module, "DriverError", PyExc_RuntimeError);
  nb::class_<OwnedLease>(module, "Lease")
      .def_ro("address", &OwnedLease::address)
      .def("release", &OwnedLease::release);
  bind_pool_class(module);

  module.def("gpu_count", [] { return without_gil(Gpu::count); });
  module.def("describe_gpu", [](int ordinal) {
    const Gpu& gpu = Gpu::at(ordinal);
    return nb::make_tuple(gpu.total(), gpu.supports(cu::kSupportsVirtualMemory),
                          gpu.supports(cu::kSupportsPools));
  });
  module.def("announce_capture", [](int change) { without_gil([=] { announce_capture(change); }); });
  module.def("release_abandoned_pools", release_abandoned_pools);
}

}  // namespace gpunb

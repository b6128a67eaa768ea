#pragma once

#include <array>
#include <map>
#include <vector>

#include "pool/arena.h"

namespace gpunb::pooling {

// The physical pages of a paged pool: where each is mapped, and the spares that are being moved.
//
// A driver call costs the same for any size of page, so pages are large where they can be. But a large
// page that a block uses only in part can be neither moved nor split, and may come to strand all the rest.
// The table adds up the sizes of such pages as the *risk*.
class PageTable {
 public:
  // Spares last as long as this does.
  class Batch {
   public:
    explicit Batch(PageTable& table) : table_(table) {}
    Batch(const Batch&) = delete;
    ~Batch() { table_.destroy_spares(); }

   private:
    PageTable& table_;
  };

  PageTable(PageSource& source, Gauges& gauges)
      : source_(source), gauges_(gauges), granule_(source.granule()) {}

  // Backs `hole` with spares or new pages, all or nothing. Pages are at most `largest`, and small where
  // `block` begins or ends. Spares that do not fit are destroyed as needed to stay under `ceiling`.
  void fill(Interval hole, Interval block, size_t largest, size_t ceiling);
  // The page becomes a spare, and still counts as held. The device has just been synchronised.
  void unmap(Interval page);
  // Maps the page at `to` as well, all or nothing. Work before `mark` may still use the old mapping, which
  // is therefore *stale*: it stays until its addresses are needed, or the page is unmapped.
  void move(Interval page, Address to, const std::shared_ptr<DeviceMark>& mark);
  // Unmaps those that overlap `addresses`, each once the work before its mark has finished.
  void unmap_stale(Interval addresses = {0, UINTPTR_MAX});
  void destroy_spares() noexcept;
  size_t spare_bytes() const { return spare_bytes_; }

  // In address order.
  std::vector<Interval> pages_within(Interval addresses) const;

  size_t risk() const { return risk_; }
  // The large pages that a block there would be the first to use in part. Either may be empty.
  std::array<Interval, 2> newly_at_risk(Interval block) const;
  // `change` is +1 when a block is handed out, and -1 when it comes back.
  void count_sharer(Interval block, int change) noexcept;

 private:
  struct Page {
    size_t size;
    PageSource::Handle handle;
    mutable size_t sharers = 0;
  };
  using Pages = std::map<Address, Page>;
  struct StaleMapping {
    Address start;
    PageSource::Handle handle;
    std::shared_ptr<DeviceMark> mark;
  };
  using StaleMappings = std::map<Address, StaleMapping>;  // by where each ends

  template <class Visit>
  void for_each_partly_used(Interval block, Visit visit) const;
  Pages::node_type spare_or_new(size_t size, size_t ceiling);
  StaleMappings::iterator unmap_stale(StaleMappings::iterator stale);
  void abandon(Interval page) noexcept;
  void keep_as_spare(Pages::node_type page) noexcept;
  void destroy_largest_spare() noexcept;

  PageSource& source_;
  Gauges& gauges_;
  const size_t granule_;
  Pages mapped_;
  // By size. Nodes move between the two maps, so that no page is lost for want of a node.
  std::multimap<size_t, Page> spares_;
  StaleMappings stale_;
  size_t spare_bytes_ = 0, risk_ = 0;
};

}  // namespace gpunb::pooling

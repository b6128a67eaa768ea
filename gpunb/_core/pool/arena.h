#pragma once

#include <deque>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "pool/allocator.h"

namespace gpunb::pooling {

// A stretch of reserved addresses. Those of one reservation are linked in order, between two edges.
struct Range : Piece {
  // A hole has no pages behind it. A foreign range was a hole, until something else mapped a part of it.
  enum class State : uint8_t { kLive, kFree, kHole, kForeign, kEdge };

  struct Entry {
    size_t size;
    Address address;
    Range* range;

    bool operator<(const Entry& other) const {
      return std::tie(size, address) < std::tie(other.size, other.address);
    }
  };
  using BySize = std::set<Entry>;

  State state = State::kEdge;
  Range *previous = nullptr, *next = nullptr;
  // A range owns its node while it is in no set, so that freeing needs no memory.
  BySize::node_type node;
  BySize::iterator position;

  Entry entry() { return {size, address, this}; }
  Address end() const { return address + size; }
  Interval interval() const { return {address, end()}; }
};

// Where a block is to go.
struct Placement {
  Interval block;
  // A live range or an edge before it, which stays put while the free ranges around it change.
  Range* origin;
};

// Best fit in reserved address space. It tracks addresses only: the caller maps the pages.
class Arena {
 public:
  explicit Arena(Queue& settled) : settled_(settled), free_(1) {}

  // Must come before anything else that names the queue.
  void admit(const Queue& queue);
  void add_reservation(Interval addresses);
  // Forgets, and returns, the reservations that are nothing but a hole.
  std::vector<Interval> remove_empty_reservations();

  // The smallest free range of the queue that is large enough, or null.
  Range* best_fit(size_t size, const Queue& queue) const;
  // The place, in holes and in free ranges that the queue may use, that needs the fewest new pages.
  std::optional<Placement> place(size_t size, const Queue& queue) const;
  static Placement place_at(const Range* range, size_t size);
  // Whether a live range could grow to `size` over the holes and free ranges that follow it.
  static bool can_grow(const Range* range, size_t size);
  std::vector<Interval> holes_in(const Placement& placement) const;
  // The range in which `address` lies, at or after `from`.
  static const Range* around(const Range* from, Address address);
  // The settled free range in which `addresses` start, at or after `from`. Empty if there is none.
  Interval settled_around(const Range* from, Interval addresses) const;
  // The next free range that the queue may use, by size and then by address, or null.
  Range* free_after(const Range::Entry& previous, const Queue& queue) const;

  // Makes one live range of `addresses`, which are free or holes, and lie at or after `from`.
  Range* claim(Range* from, Interval addresses);
  // These turn a live range into a free one or a hole, and join it with its neighbours.
  Range* release(Range* range, Queue& queue) noexcept;
  Range* make_hole(Range* range) noexcept;
  // Moves the end of a live range. To grow, it needs free ranges there.
  void resize(Range* range, size_t size);
  // Gives up for good the hole that contains `address`, at or after `from`.
  void make_foreign(Range* from, Address address) noexcept;
  void settle(Queue& queue) noexcept;
  // Makes sure that the next claims need no memory.
  void prepare_claim(size_t claims = 1);

  void add_layout(std::vector<Extent>& extents) const;
  size_t largest_free() const;
  template <class Visit>
  void for_each_free(Visit visit) const {
    for (const Range::BySize& ranges : free_) {
      for (const Range::Entry& entry : ranges) visit(*entry.range);
    }
  }

 private:
  void stock_up(size_t ranges);
  Range* new_range() noexcept;
  Range* split(Range* range, Address at) noexcept;
  void absorb_next(Range* range) noexcept;
  void list(Range* range) noexcept;
  void unlist(Range* range) noexcept;
  template <class Joins>
  Range* join_neighbours(Range* range, Joins joins) noexcept;

  Queue& settled_;
  std::vector<Range::BySize> free_;  // by queue
  Range::BySize holes_;
  std::vector<Range*> reservations_;  // the first edge of each

  std::deque<Range> storage_;
  Range* spares_ = nullptr;  // linked through `next`
  size_t spare_count_ = 0;
};

}  // namespace gpunb::pooling

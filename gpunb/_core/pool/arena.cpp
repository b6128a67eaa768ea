#include "pool/arena.h"

#include <algorithm>

namespace gpunb::pooling {
namespace {

using State = Range::State;

// Those nearest to the request in size, so that placing costs the same however many there are.
constexpr size_t kHolesTried = 256;

Range* origin_of(const Range* unused) {
  Range* range = unused->previous;
  while (range->state == State::kFree || range->state == State::kHole) range = range->previous;
  return range;
}

bool has_pages(const Range* range) { return range->state == State::kLive || range->state == State::kFree; }

bool is_free_for(const Range* range, const Queue& queue) {
  return range->state == State::kFree && (range->queue == &queue || range->queue->is_settled());
}

// The bytes of holes among the `size` bytes that start at `range`'s near end and run in the direction of
// `step`. Nothing, if something that the queue cannot use is in the way.
std::optional<size_t> unmapped_along(const Range* range, Range* Range::* step, size_t size,
                                     const Queue& queue) {
  size_t unmapped = 0;
  for (; size; range = range->*step) {
    if (range->state != State::kHole && !is_free_for(range, queue)) return std::nullopt;
    const size_t covered = std::min(size, range->size);
    if (range->state == State::kHole) unmapped += covered;
    size -= covered;
  }
  return unmapped;
}

}  // namespace

void Arena::admit(const Queue& queue) {
  if (queue.index >= free_.size()) free_.resize(queue.index + 1);
}

void Arena::add_reservation(Interval addresses) {
  stock_up(3);
  reservations_.reserve(reservations_.size() + 1);
  Range *first = new_range(), *hole = new_range(), *last = new_range();
  first->address = hole->address = addresses.start;
  last->address = addresses.end;
  hole->size = addresses.size();
  first->next = last->previous = hole;
  hole->previous = first;
  hole->next = last;
  reservations_.push_back(first);
  make_hole(hole);
}

std::vector<Interval> Arena::remove_empty_reservations() {
  std::vector<Interval> removed;
  removed.reserve(reservations_.size());
  const auto remove_if_empty = [&](Range* first) {
    Range* hole = first->next;
    if (hole->state != State::kHole || hole->next->state != State::kEdge) return false;
    removed.push_back(hole->interval());
    unlist(hole);
    hole->next->next = std::exchange(spares_, first);
    spare_count_ += 3;
    return true;
  };
  reservations_.erase(std::remove_if(reservations_.begin(), reservations_.end(), remove_if_empty),
                      reservations_.end());
  return removed;
}

Range* Arena::best_fit(size_t size, const Queue& queue) const {
  if (queue.index >= free_.size()) return nullptr;
  const Range::BySize& ranges = free_[queue.index];
  const auto found = ranges.lower_bound({size, 0, nullptr});
  return found == ranges.end() ? nullptr : found->range;
}

std::optional<Placement> Arena::place(size_t size, const Queue& queue) const {
  Range* best = nullptr;
  Address start = 0;
  size_t least = SIZE_MAX;
  auto hole = holes_.lower_bound({size, 0, nullptr});
  for (size_t step = 0; step < kHolesTried / 2 && hole != holes_.begin(); ++step) --hole;
  // Among equals the smallest hole wins, as it comes first.
  for (size_t tried = 0; tried < kHolesTried && hole != holes_.end(); ++tried, ++hole) {
    Range *first = hole->range, *last = hole->range;
    while (is_free_for(first->previous, queue)) first = first->previous;
    while (is_free_for(last->next, queue)) last = last->next;
    const auto consider = [&](std::optional<size_t> unmapped, Range* range, Address at) {
      if (unmapped && *unmapped < least) std::tie(least, best, start) = std::tuple(*unmapped, range, at);
    };
    consider(unmapped_along(first, &Range::next, size, queue), first, first->address);
    consider(unmapped_along(last, &Range::previous, size, queue), last, last->end() - size);
  }
  if (!best) return std::nullopt;
  return Placement{{start, start + size}, origin_of(best)};
}

Placement Arena::place_at(const Range* range, size_t size) {
  return {{range->address, range->address + size}, origin_of(range)};
}

bool Arena::can_grow(const Range* range, size_t size) {
  return unmapped_along(range->next, &Range::next, size - range->size, *range->queue).has_value();
}

const Range* Arena::around(const Range* from, Address address) {
  while (from->end() <= address) from = from->next;
  return from;
}

Interval Arena::settled_around(const Range* from, Interval addresses) const {
  from = around(from, addresses.start);
  return is_free_for(from, settled_) ? from->interval() : Interval{};
}

std::vector<Interval> Arena::holes_in(const Placement& placement) const {
  const Interval block = placement.block;
  std::vector<Interval> holes;
  for (const Range* range = placement.origin; range->address < block.end; range = range->next) {
    if (range->state == State::kHole && range->interval().overlaps(block))
      holes.push_back({std::max(range->address, block.start), std::min(range->end(), block.end)});
  }
  return holes;
}

Range* Arena::free_after(const Range::Entry& previous, const Queue& queue) const {
  const Range::Entry* next = nullptr;
  for (const size_t index : {settled_.index, queue.index}) {
    if (index >= free_.size()) continue;
    const auto found = free_[index].upper_bound(previous);
    if (found != free_[index].end() && (!next || *found < *next)) next = &*found;
  }
  return next ? next->range : nullptr;
}

Range* Arena::claim(Range* range, Interval addresses) {
  prepare_claim();
  while (range->end() <= addresses.start) range = range->next;
  unlist(range);
  if (range->address < addresses.start) {
    Range* before = std::exchange(range, split(range, addresses.start));
    list(before);
  }
  for (Range* last = range;; unlist(last = range->next)) {
    if (last->end() > addresses.end) list(split(last, addresses.end));
    if (last != range) absorb_next(range);
    if (range->end() == addresses.end) break;
  }
  range->state = State::kLive;
  return range;
}

Range* Arena::release(Range* range, Queue& queue) noexcept {
  range->state = State::kFree;
  range->queue = &queue;
  // Settled memory can safely pass for the queue's own, but a graph would never give it back.
  return join_neighbours(range, [&](const Range* other) {
    return is_free_for(other, queue) && (other->queue == &queue || !queue.is_capture());
  });
}

Range* Arena::make_hole(Range* range) noexcept {
  range->state = State::kHole;
  return join_neighbours(range, [](const Range* other) { return other->state == State::kHole; });
}

void Arena::resize(Range* range, size_t size) {
  prepare_claim();
  if (size < range->size) {
    release(split(range, range->address + size), *range->queue);
  } else if (size > range->size) {
    claim(range, {range->end(), range->address + size});
    absorb_next(range);
  }
}

void Arena::make_foreign(Range* range, Address address) noexcept {
  while (range->end() <= address) range = range->next;
  unlist(range);
  range->state = State::kForeign;
}

void Arena::settle(Queue& queue) noexcept {
  while (queue.index < free_.size() && !free_[queue.index].empty()) {
    Range* range = free_[queue.index].begin()->range;
    unlist(range);
    range->queue = &settled_;
    join_neighbours(range, [&](const Range* other) { return is_free_for(other, settled_); });
  }
}

void Arena::prepare_claim(size_t claims) {
  if (spare_count_ < 2 * claims) stock_up(2 * claims);
}

void Arena::add_layout(std::vector<Extent>& extents) const {
  for (const Range* first : reservations_) {
    for (const Range* range = first->next; range->state != State::kEdge; range = range->next) {
      if (!has_pages(range)) continue;
      if (!has_pages(range->previous)) extents.push_back({range->address, 0, {}});
      extents.back().size += range->size;
      extents.back().parts.push_back(
          {range->address, range->size, range->state == State::kLive ? range->data : 0});
    }
  }
}

size_t Arena::largest_free() const {
  size_t largest = 0;
  for (const Range::BySize& ranges : free_) {
    if (!ranges.empty()) largest = std::max(largest, ranges.rbegin()->size);
  }
  return largest;
}

void Arena::stock_up(size_t ranges) {
  for (; spare_count_ < ranges; ++spare_count_) {
    Range::BySize maker{Range::Entry{}};
    Range& range = storage_.emplace_back();
    range.node = maker.extract(maker.begin());
    range.next = std::exchange(spares_, &range);
  }
}

Range* Arena::new_range() noexcept {
  Range* range = std::exchange(spares_, spares_->next);
  --spare_count_;
  range->state = State::kEdge;
  range->size = 0;
  return range;
}

// Returns the upper part. Neither part is in a set.
Range* Arena::split(Range* range, Address at) noexcept {
  Range* upper = new_range();
  upper->address = at;
  upper->size = range->end() - at;
  upper->queue = range->queue;
  upper->state = range->state;
  upper->previous = range;
  upper->next = range->next;
  range->size -= upper->size;
  range->next = upper->next->previous = upper;
  return upper;
}

void Arena::absorb_next(Range* range) noexcept {
  Range* gone = range->next;
  range->size += gone->size;
  range->next = gone->next;
  range->next->previous = range;
  gone->next = std::exchange(spares_, gone);
  ++spare_count_;
}

void Arena::list(Range* range) noexcept {
  range->node.value() = range->entry();
  const bool is_hole = range->state == State::kHole;
  range->position = (is_hole ? holes_ : free_[range->queue->index]).insert(std::move(range->node)).position;
  if (!is_hole) ++range->queue->cached;
}

void Arena::unlist(Range* range) noexcept {
  const bool is_hole = range->state == State::kHole;
  range->node = (is_hole ? holes_ : free_[range->queue->index]).extract(range->position);
  if (!is_hole) --range->queue->cached;
}

template <class Joins>
Range* Arena::join_neighbours(Range* range, Joins joins) noexcept {
  while (joins(range->next)) {
    unlist(range->next);
    absorb_next(range);
  }
  while (joins(range->previous)) {
    Range* lower = range->previous;
    unlist(lower);
    lower->queue = range->queue;
    absorb_next(range = lower);
  }
  list(range);
  return range;
}

}  // namespace gpunb::pooling

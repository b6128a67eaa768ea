// Best fit in reserved address space, with physical pages mapped on demand and moved from free ranges
// when the pool would otherwise grow. docs/pool.md explains the policy.
#include <algorithm>

#include "pool/gaps.h"
#include "pool/page_table.h"

namespace gpunb::pooling {
namespace {

// Pages are moved rather than added once the pool would hold this much more than it has ever needed.
constexpr double kSlack = 0.09;
constexpr size_t kLeastSlack = 32 * kMiB;

// Partly used large pages may add up to this share of the limit, or of the device.
constexpr size_t kRiskDivisor = 128;
// A page is at most this share of its block or, if that is more, of the most that was in use.
constexpr size_t kBlockDivisor = 8, kPoolDivisor = 48;
constexpr size_t kLargestPage = 32 * kMiB;
constexpr size_t kSplitAtOnce = 256 * kMiB;

constexpr size_t kSmallReservation = 1024 * kMiB;

class Paged final : public Allocator {
 public:
  Paged(std::unique_ptr<PageSource> source, StreamQueues& queues, Gauges& gauges)
      : source_(std::move(source)),
        queues_(queues),
        gauges_(gauges),
        granule_(source_->granule()),
        capacity_(source_->capacity()),
        pages_(*source_, gauges),
        small_(queues.settled()),
        large_(queues.settled()) {}

  Piece* take(size_t size, Queue& queue) override {
    arena_for(size).admit(queue);
    Range* range = best_fit(size, queue);
    return range ? take_from(range, size) : nullptr;
  }

  Piece* obtain(size_t size, Queue& queue) override {
    queues_.settle_idle(&queue);
    if (Piece* piece = take(size, queue)) return piece;
    if (size > capacity_) source_->check_room(size);
    const PageTable::Batch batch(pages_);
    try {
      return obtain_under(ceiling_for(size), size, queue);
    } catch (const Failure& failure) {
      if (failure.cause != Failure::Cause::kExhausted) throw;
    }
    // A trim also returns empty reservations, in case it is address space that has run out.
    return retry_after_trim(*this, queues_, [&] { return obtain_under(0, size, queue); });
  }

  bool resize(Piece* piece, size_t size) override {
    Range* range = static_cast<Range*>(piece);
    const size_t old_size = range->size;
    if (is_small(size) != is_small(old_size) || (size > old_size && !back_growth(range, size))) return false;
    arena_for(size).resize(range, size);
    count_use({range->address, range->address + old_size}, -1);
    count_use(range->interval(), +1);
    return true;
  }

  void give_back(Piece* piece) noexcept override {
    Range* range = static_cast<Range*>(piece);
    count_use(range->interval(), -1);
    arena_for(range->size).release(range, *range->queue);
  }

  void settle(Queue& queue) noexcept override {
    for (Arena* arena : {&small_, &large_}) arena->settle(queue);
  }

  void trim() override {
    const PageTable::Batch batch(pages_);
    pages_.unmap_stale();
    unmap_free_pages(SIZE_MAX, {});
    most_in_use_ = in_use_;
    has_split_pages_ = false;
    for (Arena* arena : {&small_, &large_}) {
      for (const Interval addresses : arena->remove_empty_reservations())
        source_->unreserve(addresses.start, addresses.size());
    }
  }

  bool has_own_cache() const override { return true; }

  std::vector<Extent> layout() const override {
    std::vector<Extent> extents;
    for (const Arena* arena : {&small_, &large_}) arena->add_layout(extents);
    return extents;
  }

  size_t largest_reusable() const override {
    size_t movable = 0;
    for (const Arena* arena : {&small_, &large_}) {
      arena->for_each_free([&](const Range& range) {
        if (range.queue->is_capture()) return;
        for (const Interval page : pages_.pages_within(range.interval())) movable += page.size();
      });
    }
    return std::max({movable, small_.largest_free(), large_.largest_free()});
  }

 private:
  struct Move {
    Arena* arena;
    Range* origin;
    Interval page, target;
  };

  // Small blocks are kept apart, so that one that lives long pins no page among the large ones.
  bool is_small(size_t size) const { return size <= granule_ / 2; }
  Arena& arena_for(size_t size) { return is_small(size) ? small_ : large_; }

  size_t risk_budget() const { return std::min<size_t>(gauges_.limit, capacity_) / kRiskDivisor; }

  size_t ceiling_for(size_t size) const {
    const size_t most = std::max(most_in_use_, in_use_ + size);
    return std::min<size_t>(gauges_.limit, most + std::max<size_t>(most * kSlack, kLeastSlack));
  }

  size_t largest_page_for(size_t size) const {
    const size_t most = std::max(most_in_use_, in_use_ + size);
    const size_t allowed =
        std::min({kLargestPage, std::max(size / kBlockDivisor, most / kPoolDivisor), risk_budget() / 2});
    size_t page = granule_;
    while (page * 2 <= allowed && !has_split_pages_) page *= 2;
    return page;
  }

  Range* best_fit(size_t size, const Queue& queue) {
    const Arena& arena = arena_for(size);
    Range* own = arena.best_fit(size, queue);
    Range* settled = queue.is_settled() ? nullptr : arena.best_fit(size, queues_.settled());
    return !own || (settled && settled->size < own->size) ? settled : own;
  }

  size_t added_risk(Interval block) const {
    const auto [first, second] = pages_.newly_at_risk(block);
    return first.size() + second.size();
  }

  bool is_too_risky(Interval block) const {
    const size_t added = is_small(block.size()) ? 0 : added_risk(block);
    return added && pages_.risk() + added > risk_budget();
  }

  Piece* take_from(Range* range, size_t size) {
    const Interval block{range->address, range->address + size};
    return is_too_risky(block) ? nullptr : hand_out({block, range});
  }

  Piece* hand_out(const Placement& placement) {
    Range* range = arena_for(placement.block.size()).claim(placement.origin, placement.block);
    count_use(placement.block, +1);
    return range;
  }

  // `change` is +1 when a block is handed out, and -1 when it comes back.
  void count_use(Interval block, int change) noexcept {
    if (!is_small(block.size())) pages_.count_sharer(block, change);
    in_use_ += change * block.size();
    most_in_use_ = std::max(most_in_use_, in_use_);
  }

  // In order of cost: new pages under the ceiling, another stream's block behind an event, the stream's own
  // free pages, then any free pages after a wait for the device. The ceiling is an aim; only the limit
  // refuses.
  Piece* obtain_under(size_t ceiling, size_t size, Queue& queue) {
    for (;;) {
      Placement placement = place(size, queue);
      if (needs_room(placement, ceiling)) {
        if (Piece* piece = borrow(size, queue)) return piece;
        move_own_pages(placement, queue, ceiling);
        if (needs_room(placement, ceiling) && queues_.synchronize())
          make_room(placement = place(size, queue), ceiling);
      }
      if (fill_holes(placement, ceiling)) return hand_out(placement);
    }
  }

  // Puts pages behind a live range, up to `size`. False if they cannot go there.
  bool back_growth(Range* range, size_t size) {
    if (!Arena::can_grow(range, size)) return false;
    const Placement placement{{range->address, range->address + size}, range};
    const size_t ceiling = ceiling_for(size - range->size);
    const PageTable::Batch batch(pages_);
    if (needs_room(placement, ceiling)) make_room(placement, ceiling);
    return fill_holes(placement, ceiling);
  }

  bool needs_room(const Placement& placement, size_t ceiling) {
    return gauges_.held + unmapped_bytes(placement) > ceiling || is_too_risky(placement.block);
  }

  // The device has just been synchronised.
  void make_room(const Placement& placement, size_t ceiling) {
    if (is_too_risky(placement.block)) split_pages_around(placement, ceiling);
    const size_t wanted = gauges_.held - pages_.spare_bytes() + unmapped_bytes(placement);
    if (wanted > ceiling) unmap_free_pages(wanted - ceiling, placement.block);
  }

  // Fills the holes with free pages that the queue may use, as far as they fit and the ceiling calls for it.
  // Stream order protects such a page at any address, so the device goes on working meanwhile.
  void move_own_pages(const Placement& placement, Queue& queue, size_t ceiling) {
    if (!queues_.has_device() || gauges_.held > ceiling || is_too_risky(placement.block)) return;
    const size_t wanted = gauges_.held + unmapped_bytes(placement) - ceiling;
    const std::vector<Move> moves = plan_moves(placement, queue, wanted);
    const std::shared_ptr<DeviceMark> mark = moves.empty() ? nullptr : queues_.mark_device();
    if (!mark) return;
    Arena& arena = arena_for(placement.block.size());
    for (const Move& move : moves) {
      move.arena->prepare_claim(2), arena.prepare_claim(2);
      pages_.move(move.page, move.target.start, mark);
      move.arena->make_hole(move.arena->claim(move.origin, move.page));
      arena.release(arena.claim(placement.origin, move.target), queue);
    }
  }

  std::vector<Move> plan_moves(const Placement& placement, const Queue& queue, size_t wanted) {
    const Interval block = placement.block;
    const size_t risk_left = risk_budget() - std::min(risk_budget(), pages_.risk() + added_risk(block));
    // Small blocks are not counted as sharers, so they get no large page.
    Gaps gaps(block, granule_, is_small(block.size()) ? 0 : risk_left);
    for (const Interval part : arena_for(block.size()).holes_in(placement))
      gaps.add(whole_granules(part), Arena::around(placement.origin, part.start)->interval());
    std::vector<Move> moves;
    for_each_donor(queue, [&](Arena& arena, Range* range) {
      const std::vector<Interval> pages = pages_.pages_within(range->interval());
      Range* const origin = Arena::place_at(range, 0).origin;
      for (auto page = pages.rbegin(); gaps.filled() < wanted && page != pages.rend(); ++page) {
        if (page->overlaps(block)) continue;
        if (const auto target = gaps.fit(page->size())) moves.push_back({&arena, origin, *page, *target});
      }
      return gaps.filled() < wanted;
    });
    return moves;
  }

  Piece* borrow(size_t size, const Queue& queue) {
    Range* range = nullptr;
    const auto has_room = [&](const Queue& other) {
      range = arena_for(size).best_fit(size, other);
      return range && !is_too_risky({range->address, range->address + size});
    };
    return queues_.wait_for_lender(queue, has_room) ? take_from(range, size) : nullptr;
  }

  Placement place(size_t size, const Queue& queue) {
    if (const Range* range = best_fit(size, queue)) return Arena::place_at(range, size);
    Arena& arena = arena_for(size);
    if (const std::optional<Placement> placement = arena.place(size, queue)) return *placement;
    reserve(arena, round_up(size, granule_),
            is_small(size) ? std::min(kSmallReservation, capacity_) : 2 * capacity_);
    return *arena.place(size, queue);
  }

  // Address space costs nothing, unless the process has a limit on it.
  void reserve(Arena& arena, size_t least, size_t wanted) {
    Address start = 0;
    size_t size = 0;
    for (; !start; wanted /= 8) {
      size = round_up(std::max(least, wanted), granule_);
      try {
        start = source_->reserve(size);
      } catch (const Failure& failure) {
        if (failure.cause != Failure::Cause::kExhausted || size == least) throw;
      }
    }
    try {
      arena.add_reservation({start, start + size});
    } catch (...) {
      source_->unreserve(start, size);
      throw;
    }
  }

  Interval whole_granules(Interval addresses) const {
    return {round_down(addresses.start, granule_), round_up(addresses.end, granule_)};
  }

  size_t unmapped_bytes(const Placement& placement) {
    size_t bytes = 0;
    for (const Interval hole : arena_for(placement.block.size()).holes_in(placement))
      bytes += whole_granules(hole).size();
    return bytes;
  }

  // False if a hole turned out to be foreign, so that the block must go elsewhere.
  bool fill_holes(const Placement& placement, size_t ceiling) {
    const size_t unmapped = unmapped_bytes(placement), spare = pages_.spare_bytes();
    if (unmapped && gauges_.held - spare + unmapped > gauges_.limit) throw Failure::over_limit();
    if (unmapped > spare + 4 * kLargestPage) source_->check_room(unmapped - spare);
    Arena& arena = arena_for(placement.block.size());
    for (const Interval part : arena.holes_in(placement)) {
      try {
        fill(arena, placement.origin, whole_granules(part), placement.block, ceiling);
      } catch (const AddressesTaken&) {
        arena.make_foreign(placement.origin, part.start);
        return false;
      }
    }
    return true;
  }

  void fill(Arena& arena, Range* from, Interval hole, Interval block, size_t ceiling) {
    arena.prepare_claim();
    pages_.fill(hole, block, largest_page_for(block.size()), ceiling);
    arena.release(arena.claim(from, hole), queues_.settled());
  }

  // Returns the hole that the page has become a part of.
  Interval unmap(Arena& arena, Range* from, Interval page) {
    arena.prepare_claim();
    pages_.unmap(page);
    return arena.make_hole(arena.claim(from, page))->interval();
  }

  // Replaces the large pages of the free ranges at the block's ends with small ones. Where one block has
  // ended others will, so doing a stretch at once saves a wait for each page.
  void split_pages_around(const Placement& placement, size_t ceiling) {
    for (const Interval at_risk : pages_.newly_at_risk(placement.block)) {
      const Interval free = large_.settled_around(placement.origin, at_risk);
      if (!at_risk.size() || !free.contains(at_risk)) continue;
      for (const Interval page :
           pages_.pages_within({at_risk.start, std::min(free.end, at_risk.start + kSplitAtOnce)})) {
        if (page.size() == granule_) continue;
        unmap(large_, placement.origin, page);
        pages_.destroy_spares();
        has_split_pages_ = true;
        fill(large_, placement.origin, page, {}, ceiling);
      }
    }
  }

  // The free ranges that the queue may use, for as long as `visit` gives true. The smallest come first, but
  // those under two granules last: many may hold no whole page.
  template <class Visit>
  void for_each_donor(const Queue& queue, Visit visit) {
    for (const Interval sizes : {Interval{2 * granule_, SIZE_MAX}, Interval{granule_, 2 * granule_}}) {
      for (Range::Entry after{sizes.start, 0, nullptr};;) {
        Range *small = small_.free_after(after, queue), *large = large_.free_after(after, queue);
        const bool is_small_next = small && (!large || small->entry() < large->entry());
        Range* range = is_small_next ? small : large;
        if (!range || range->size >= sizes.end) break;
        after = range->entry();
        if (!visit(is_small_next ? small_ : large_, range)) return;
      }
    }
  }

  void unmap_free_pages(size_t wanted, Interval keep) {
    for_each_donor(queues_.settled(), [&](Arena& arena, Range* range) {
      return (wanted = unmap_pages_of(arena, range, wanted, keep)) > 0;
    });
  }

  // From the far end, as blocks go to the near one. Returns what is still wanted.
  size_t unmap_pages_of(Arena& arena, Range* range, size_t wanted, Interval keep) {
    const std::vector<Interval> pages = pages_.pages_within(range->interval());
    for (auto page = pages.rbegin(); wanted && page != pages.rend(); ++page) {
      if (page->overlaps(keep)) continue;
      const Interval hole = unmap(arena, range, *page);
      wanted -= std::min(wanted, page->size());
      if (!wanted || page + 1 == pages.rend() || page[1].overlaps(keep)) source_->vacate(hole);
    }
    return wanted;
  }

  const std::unique_ptr<PageSource> source_;
  StreamQueues& queues_;
  Gauges& gauges_;
  const size_t granule_, capacity_;
  PageTable pages_;
  Arena small_, large_;
  size_t in_use_ = 0;
  // Both since the last trim. Work that has had large pages split would have new ones split too.
  size_t most_in_use_ = 0;
  bool has_split_pages_ = false;
};

}  // namespace

std::unique_ptr<Allocator> make_paged(std::unique_ptr<PageSource> source, StreamQueues& queues,
                                      Gauges& gauges) {
  return std::make_unique<Paged>(std::move(source), queues, gauges);
}

}  // namespace gpunb::pooling

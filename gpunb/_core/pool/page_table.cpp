#include "pool/page_table.h"

#include <algorithm>

namespace gpunb::pooling {

void PageTable::fill(Interval hole, Interval block, size_t largest, size_t ceiling) {
  const Address inner_end = std::min(hole.end, round_down(block.end, granule_));
  unmap_stale(hole);
  Address at = hole.start;
  try {
    while (at < hole.end) {
      const bool is_inner = at >= block.start && at < inner_end;
      Pages::node_type page = spare_or_new(is_inner ? std::min(largest, inner_end - at) : granule_, ceiling);
      try {
        source_.map(at, page.mapped().size, page.mapped().handle);
      } catch (...) {
        keep_as_spare(std::move(page));
        throw;
      }
      page.key() = std::exchange(at, at + page.mapped().size);
      mapped_.insert(std::move(page));
    }
    source_.open(hole.start, hole.size());
  } catch (...) {
    for (auto page = mapped_.lower_bound(hole.start); page != mapped_.end() && page->first < at;) {
      abandon({page->first, page->first + page->second.size});
      keep_as_spare(mapped_.extract(page++));
    }
    throw;
  }
}

void PageTable::move(Interval page, Address to, const std::shared_ptr<DeviceMark>& mark) {
  unmap_stale({to, to + page.size()});
  const PageSource::Handle handle = mapped_.at(page.start).handle;
  StaleMappings maker{{page.end, {page.start, handle, mark}}};
  source_.map(to, page.size(), handle);
  try {
    source_.open(to, page.size());
  } catch (...) {
    abandon({to, to + page.size()});
    throw;
  }
  stale_.merge(maker);
  Pages::node_type moved = mapped_.extract(page.start);
  moved.key() = to;
  mapped_.insert(std::move(moved));
}

void PageTable::unmap_stale(Interval addresses) {
  auto stale = stale_.upper_bound(addresses.start);
  while (stale != stale_.end() && stale->second.start < addresses.end) stale = unmap_stale(stale);
}

// Returns the next.
PageTable::StaleMappings::iterator PageTable::unmap_stale(StaleMappings::iterator stale) {
  stale->second.mark->wait();
  source_.unmap(stale->second.start, stale->first - stale->second.start);
  return stale_.erase(stale);
}

// Unmaps a page that could not be opened.
void PageTable::abandon(Interval page) noexcept {
  try {
    source_.unmap(page.start, page.size());
  } catch (const std::exception&) {
    // The context is lost, and its mappings with it. The first error is the one to report.
  }
}

void PageTable::unmap(Interval page) {
  // The driver would keep the memory of a spare that is destroyed with a mapping left.
  const PageSource::Handle handle = mapped_.at(page.start).handle;
  for (auto stale = stale_.begin(); stale != stale_.end();)
    stale = stale->second.handle == handle ? unmap_stale(stale) : std::next(stale);
  source_.unmap(page.start, page.size());
  keep_as_spare(mapped_.extract(page.start));
}

void PageTable::destroy_spares() noexcept {
  while (!spares_.empty()) destroy_largest_spare();
}

std::vector<Interval> PageTable::pages_within(Interval addresses) const {
  std::vector<Interval> pages;
  for (auto page = mapped_.lower_bound(addresses.start);
       page != mapped_.end() && page->first + page->second.size <= addresses.end; ++page)
    pages.push_back({page->first, page->first + page->second.size});
  return pages;
}

template <class Visit>
void PageTable::for_each_partly_used(Interval block, Visit visit) const {
  const Page* visited = nullptr;
  for (const Address inside : {block.start, block.end - 1}) {
    auto found = mapped_.upper_bound(inside);
    if (found == mapped_.begin()) continue;
    const auto& [start, page] = *--found;
    const Interval addresses{start, start + page.size};
    if (inside >= addresses.end || page.size == granule_ || block.contains(addresses) || &page == visited)
      continue;
    visit(addresses, page);
    visited = &page;
  }
}

std::array<Interval, 2> PageTable::newly_at_risk(Interval block) const {
  std::array<Interval, 2> pages;
  size_t count = 0;
  for_each_partly_used(block, [&](Interval addresses, const Page& page) {
    if (!page.sharers) pages[count++] = addresses;
  });
  return pages;
}

void PageTable::count_sharer(Interval block, int change) noexcept {
  for_each_partly_used(block, [&](Interval, const Page& page) {
    if (!page.sharers) risk_ += page.size;
    page.sharers += change;
    if (!page.sharers) risk_ -= page.size;
  });
}

// At most `size`. A spare of under half that would cost more calls than it saves.
PageTable::Pages::node_type PageTable::spare_or_new(size_t size, size_t ceiling) {
  auto spare = spares_.upper_bound(size);
  if (spare != spares_.begin() && (--spare)->first * 2 > size) {
    spare_bytes_ -= spare->first;
    return spares_.extract(spare);
  }
  while (!spares_.empty() && gauges_.held + size > ceiling) destroy_largest_spare();
  Pages maker{{0, Page{size, 0}}};
  maker.begin()->second.handle = source_.create(size);
  gauges_.set_held(gauges_.held + size);
  return maker.extract(maker.begin());
}

void PageTable::keep_as_spare(Pages::node_type page) noexcept {
  spare_bytes_ += page.key() = page.mapped().size;
  spares_.insert(std::move(page));
}

void PageTable::destroy_largest_spare() noexcept {
  const Page page = spares_.extract(std::prev(spares_.end())).mapped();
  source_.destroy(page.handle);
  spare_bytes_ -= page.size;
  gauges_.set_held(gauges_.held - page.size);
}

}  // namespace gpunb::pooling

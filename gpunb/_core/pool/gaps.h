#pragma once

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "memory/interval.h"

namespace gpunb::pooling {

// The parts of a block that have no pages, as they are fitted with pages that are to move there.
//
// The free pages seldom add up to a gap exactly. So if the hole goes on past the block, the last page may
// too.
class Gaps {
 public:
  // Large pages that the block uses only in part may add up to `risk_left`.
  Gaps(Interval block, size_t granule, size_t risk_left)
      : block_(block), granule_(granule), risk_left_(risk_left) {}

  // `needed` is the part of `hole` that the block touches, in whole granules.
  void add(Interval needed, Interval hole) {
    const size_t above = hole.end - needed.end, below = needed.start - hole.start;
    gaps_.push_back({needed, std::max(above, below), below > above});
  }

  // Gives a page of that size its addresses, if any suit it.
  std::optional<Interval> fit(size_t size) {
    // A gap with no room beyond it can be filled only exactly, so it chooses first.
    const auto rank = [&](const Gap& gap) {
      return std::tuple(gap.needed.size() < size, gap.beyond > 0, gap.needed.size());
    };
    Gap* best = nullptr;
    for (Gap& gap : gaps_) {
      const bool fits = gap.needed.size() && gap.needed.size() + gap.beyond >= size;
      if (fits && risk_of(gap.next(size)) <= risk_left_ && (!best || rank(gap) < rank(*best))) best = &gap;
    }
    if (!best) return std::nullopt;
    const Interval page = best->next(size);
    const size_t covered = std::min(size, best->needed.size());
    best->is_downward ? best->needed.end -= covered : best->needed.start += covered;
    risk_left_ -= risk_of(page);
    filled_ += covered;
    return page;
  }

  size_t filled() const { return filled_; }

 private:
  struct Gap {
    Interval needed;
    size_t beyond;  // on the side that it is filled towards
    bool is_downward;

    Interval next(size_t size) const {
      return is_downward ? Interval{needed.end - size, needed.end}
                         : Interval{needed.start, needed.start + size};
    }
  };

  size_t risk_of(Interval page) const {
    return page.size() == granule_ || block_.contains(page) ? 0 : page.size();
  }

  const Interval block_;
  const size_t granule_;
  size_t risk_left_, filled_ = 0;
  std::vector<Gap> gaps_;
};

}  // namespace gpunb::pooling

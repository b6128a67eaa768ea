#pragma once

#include <algorithm>
#include <vector>

#include "ledger/peak.h"

namespace gpunb {

// What one scope has seen of one device.
//
// Copying every line's bytes at each new peak would cost too much. Instead a new peak starts a new
// epoch, and a line saves its bytes the first time that it changes within an epoch. A line that has
// not changed since the peak still holds what it held then.
class DeviceScope {
 public:
  explicit DeviceScope(Bytes used = 0) : start(used), peak{used} {}

  void before_line_changes(SiteId site, Bytes held, Bytes change) {
    if (site >= lines_.size()) lines_.resize(site + 1);
    Line& line = lines_[site];
    if (change > 0) line.allocated += change;
    if (line.epoch == epoch_) return;
    line.epoch = epoch_;
    line.at_peak = held;
  }

  void observe(Bytes used) {
    if (used <= peak.bytes) return;
    peak.bytes = used;
    ++epoch_;
  }

  Bytes allocated(SiteId site) const { return site < lines_.size() ? lines_[site].allocated : 0; }

  Bytes at_peak(SiteId site, Bytes held_now) const {
    return site < lines_.size() && lines_[site].epoch == epoch_ ? lines_[site].at_peak : held_now;
  }

  Bytes start;
  Peak peak;

 private:
  struct Line {
    Bytes allocated = 0;
    Bytes at_peak = 0;
    uint64_t epoch = 0;
  };

  uint64_t epoch_ = 1;
  std::vector<Line> lines_;  // by site
};

struct Scope {
  uint64_t id;
  bool complete;                     // false once allocations may have bypassed the ledger
  std::vector<DeviceScope> devices;  // by device
};

}  // namespace gpunb

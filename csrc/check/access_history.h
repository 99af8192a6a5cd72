// The accesses to some memory that a later one could still race with.
#pragma once

#include "check/footprint.h"
#include "check/races.h"
#include "check/stream_order.h"

namespace torch_npu::check {

struct Access {
  Footprint footprint;
  StreamOrder::Moment moment;
  Call call;
  int position;
  bool written;
  bool partial;
  bool inherited = false;  // from an earlier owner of the memory

  // Which elements a partial access uses is not known, so it meets only one that uses them all.
  bool conflicts_with(const Access& other) const {
    if (!written && !other.written) {
      return false;
    }
    if (partial || other.partial) {
      return partial ? !other.partial && other.footprint.covers(footprint) : footprint.covers(other.footprint);
    }
    return footprint.overlaps(other.footprint);
  }

  // Whether all that conflicts with `other` conflicts with this one too.
  bool includes(const Access& other) const {
    return (written || !other.written) &&
           (partial ? other.partial && footprint == other.footprint : footprint.covers(other.footprint));
  }
};

struct AccessHistory {
  // Past this, the oldest is forgotten: a miss, where a history without end would slow every call.
  static constexpr size_t kMost = 64;

  std::vector<Access> accesses;

  // The latest one.
  template <class Unordered>
  const Access* find_conflict(const Access& later, const Unordered& is_unordered) const {
    const auto found = std::find_if(accesses.rbegin(), accesses.rend(), [&](const Access& earlier) {
      return is_unordered(earlier) && later.conflicts_with(earlier);
    });
    return found != accesses.rend() ? &*found : nullptr;
  }

  // An earlier access can go once this one follows and includes it: what races with that races with this.
  void add(const Access& access, const StreamOrder& order) {
    const auto can_go = [&](const Access& earlier) {
      return (access.includes(earlier) && order.precedes(earlier.moment, access.moment.timeline)) ||
             order.is_complete(earlier.moment);
    };
    // Mostly that is the latest, and its place is simply taken.
    const bool replaces = !accesses.empty() && can_go(accesses.back());
    if (std::any_of(accesses.begin(), accesses.end() - replaces, can_go)) {
      std::erase_if(accesses, can_go);
    } else if (replaces) {
      accesses.back() = access;
      return;
    }
    if (!accesses.empty() && continues(accesses.back(), access)) {
      accesses.back().footprint = Footprint::range(accesses.back().footprint.begin, access.footprint.end);
      return;
    }
    if (accesses.size() >= kMost) {
      accesses.erase(accesses.begin());
    }
    accesses.push_back(access);
  }

 private:
  // As in a loop over the rows of a tensor.
  static bool continues(const Access& last, const Access& next) {
    return last.footprint.end == next.footprint.begin && last.footprint.is_range() && next.footprint.is_range() &&
           last.moment == next.moment && last.call.site == next.call.site && last.call.schema == next.call.schema &&
           last.position == next.position && !last.partial && !last.inherited;
  }
};

}  // namespace torch_npu::check

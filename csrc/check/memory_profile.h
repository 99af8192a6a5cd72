// Which lines of the program hold device memory: at the peak, when it ran out, and over the whole run.
#pragma once

#include <c10/core/Device.h>

#include "check/findings.h"

namespace torch_npu::check {

struct Origin {
  Site site;     // as for a finding
  Site library;  // the innermost line of a library that `site` called, if any
  bool backward = false;

  bool operator==(const Origin&) const = default;
};

// The live blocks of one origin. Sizes are rounded as in the allocator's statistics.
struct Holding {
  size_t origin;  // an index into the profile's
  int64_t bytes;
  int64_t blocks;
};

struct MemoryMoment {
  int64_t allocation = 0;  // how many the device had made
  int64_t bytes = 0;
  std::vector<Holding> holdings;
};

struct Shortage {
  MemoryMoment moment;
  size_t origin;
  size_t requested_bytes;
  size_t available_bytes;
  double fraction;  // of the capacity that the process was allowed
  int64_t count;    // of shortages so far
};

// That of one device.
struct MemoryProfile {
  std::vector<Origin> origins;
  int64_t allocations = 0;
  MemoryMoment peak;
  std::optional<Shortage> last_shortage;

  // The highest moment of each `stretch` allocations, with only its largest holdings.
  std::vector<MemoryMoment> timeline;
  int64_t stretch = 1;
};

// Call once, after register_checker and before the device starts. Until then nothing is recorded, at no cost.
void start_memory_profile(Site (*library_site)());

MemoryProfile memory_profile(c10::DeviceIndex index);

}  // namespace torch_npu::check

// The recent allocations and frees of one device, and where its live blocks were allocated.
#pragma once

#include <deque>
#include <unordered_map>

#include "runtime/allocator.h"

namespace torch_npu {

// Not thread-safe.
class MemoryHistory {
 public:
  void record(const HistorySettings& settings, MemoryEvent event);

  // Forgets what `settings` would not have recorded.
  void conform(const HistorySettings& settings);

  MemoryContext origin(uintptr_t address) const;
  std::vector<MemoryEvent> events() const { return {events_.begin(), events_.end()}; }

 private:
  std::deque<MemoryEvent> events_;
  std::unordered_map<uintptr_t, MemoryContext> origins_;
};

}  // namespace torch_npu

#include "runtime/memory_history.h"

namespace torch_npu {

void MemoryHistory::record(const HistorySettings& settings, MemoryEvent event) {
  if (event.action == MemoryEvent::Action::kFree) {
    origins_.erase(event.address);
  } else if (event.action == MemoryEvent::Action::kAllocate && event.context != nullptr) {
    origins_[event.address] = event.context;
  }
  if (settings.stacks < HistorySettings::Stacks::kAllocations) {
    event.context = nullptr;
  }
  events_.push_back(std::move(event));
  conform(settings);
}

void MemoryHistory::conform(const HistorySettings& settings) {
  while (events_.size() > settings.max_events) {
    events_.pop_front();
  }
  if (settings.stacks == HistorySettings::Stacks::kNone && !origins_.empty()) {
    origins_.clear();
  }
}

MemoryContext MemoryHistory::origin(uintptr_t address) const {
  const auto found = origins_.find(address);
  return found == origins_.end() ? nullptr : found->second;
}

}  // namespace torch_npu

// What every engine's allocator offers beyond PyTorch's interface: a limit, a snapshot and a history.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <vector>

namespace torch_npu {

// The call stack at an allocation or a free. Null where none was gathered.
using MemoryContext = std::shared_ptr<c10::GatheredContext>;

struct MemoryBlock {
  uintptr_t address;
  size_t bytes;
  size_t requested_bytes;
  MemoryContext context;
};

// An unbroken range of reserved memory, and the allocated blocks in it by address.
struct MemorySegment {
  uintptr_t address;
  size_t bytes;
  bool small;
  std::vector<MemoryBlock> blocks;
};

struct MemoryEvent {
  enum class Action : int8_t { kAllocate, kFree, kOutOfMemory };

  Action action;
  uintptr_t address;  // for kOutOfMemory, the bytes that were still free
  size_t bytes;
  c10::StreamId stream;
  int64_t microseconds;  // since 1970
  MemoryContext context;
};

struct MemorySnapshot {
  std::vector<MemorySegment> segments;
  std::vector<MemoryEvent> events;
};

struct HistorySettings {
  // Which records get a call stack. Each level includes those before it.
  enum class Stacks : int8_t { kNone, kBlocks, kAllocations, kFrees };

  size_t max_events = 0;  // of each device; the oldest are dropped
  Stacks stacks = Stacks::kNone;
  MemoryContext (*gather)() = nullptr;
};

class Allocator : public c10::DeviceAllocator {
 public:
  // The share of the chip's memory that this process may allocate.
  virtual double fraction(c10::DeviceIndex index) = 0;
  virtual void set_fraction(c10::DeviceIndex index, double fraction) = 0;

  // The peak of allocated bytes over the life of the process, which no reset of the statistics touches.
  virtual size_t highest_allocated(c10::DeviceIndex index) = 0;

  // Once freed, the memory is not reused before the stream's queue has done the work that it had by then.
  virtual void hold(const c10::DataPtr& data, c10::Stream stream) = 0;

  virtual void record_history(const HistorySettings& settings) = 0;
  virtual MemorySnapshot snapshot(c10::DeviceIndex index) = 0;
};

}  // namespace torch_npu

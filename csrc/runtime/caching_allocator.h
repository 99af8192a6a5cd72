// Device memory on the host: arenas per device, the chip's capacity, and statistics.
#pragma once

#include "runtime/allocator.h"

namespace torch_npu {

class CachingAllocator : public Allocator {
 public:
  // Memory for a kernel, labelled as the CPU's. It is reserved, but not counted as allocated until adopted.
  virtual c10::DataPtr workspace(c10::DeviceIndex index, size_t bytes) = 0;
  virtual bool try_adopt(c10::DataPtr& data, c10::DeviceIndex index) = 0;

  // Frees `block` if it is ours. Any other pointer is turned away without taking the lock.
  virtual bool try_free(void* block) = 0;
};

CachingAllocator& caching_allocator();

}  // namespace torch_npu

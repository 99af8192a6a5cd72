// Pinned host memory. Unless the engine has its own, this is ordinary memory, cached as the device's is.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace torch_npu {

at::HostAllocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace torch_npu

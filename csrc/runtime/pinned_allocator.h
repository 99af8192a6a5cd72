// Pinned host memory. Copies are synchronous, so this is ordinary memory that is remembered as pinned.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_npu {

c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace torch_npu

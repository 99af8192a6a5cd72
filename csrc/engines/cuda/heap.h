#pragma once

#include "runtime/heap.h"

namespace torch_npu::cuda {

// The memory of npu:`index`, from PyTorch's caching allocator for its GPU. That allocator knows the streams: it hands a
// freed block out again only to the one that it was allocated on.
std::unique_ptr<Heap> make_heap(c10::DeviceIndex index, size_t capacity);

// If this is the GPU's out-of-memory error, raises that of npu:`index` in its place.
void translate_shortage(const c10::OutOfMemoryError& error, c10::DeviceIndex index);

}  // namespace torch_npu::cuda

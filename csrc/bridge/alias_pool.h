// Making and freeing an alias costs three heap objects, a tenth of a small operator's time. So each thread keeps a
// few aliases that nothing else ever saw, detached from their memory, and rebinds them.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_npu {

// An engine tensor, with a storage of its own, over the memory of `npu`, which is dense.
at::Tensor take_alias(const at::Tensor& npu);

// Keeps `alias` for reuse if this is the last reference to it and its storage.
void retire_alias(at::Tensor alias) noexcept;

}  // namespace torch_npu

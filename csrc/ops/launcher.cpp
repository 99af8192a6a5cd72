#include "ops/launcher.h"

#include <ATen/ops/from_blob.h>

namespace torch_npu::ops {

void* Launcher::stream() const { return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_).native_handle(); }

// The allocator reuses memory in the order of the stream, so it may be freed while its kernels still run.
void* Launcher::workspace(int64_t bytes) {
  return workspaces_.emplace_back(at::empty({bytes}, at::device(device_).dtype(at::kByte))).mutable_data_ptr();
}

// The driver has read pageable memory by the time that an asynchronous copy returns.
const void* Launcher::upload(const void* values, size_t bytes) {
  if (bytes == 0) {
    return nullptr;
  }
  const auto size = static_cast<int64_t>(bytes);
  const void* copy = workspace(size);
  workspaces_.back().copy_(at::from_blob(const_cast<void*>(values), {size}, at::kByte), /*non_blocking=*/true);
  return copy;
}

Tensor GpuArguments::bring(const Tensor& tensor) const {
  if (tensor.defined() && tensor.is_cpu() && tensor.dim() == 0) {
    return tensor.to(device_);
  }
  Tensor same = tensor;
  bring(same);
  return same;
}

Tensor& GpuArguments::bring(Tensor& written) const {
  TORCH_CHECK(!written.defined() || written.device() == device_,
              "Expected all tensors to be on the same device, but got ", device_, " and ", written.device());
  return written;
}

}  // namespace torch_npu::ops

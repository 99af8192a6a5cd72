// Catches the host's own operators on a buffer that an asynchronous copy is using.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_npu::check {

// Watches the tensor, its base and the views that are made of them, until the copy has been waited for.
void watch_host_buffer(const at::Tensor& host);

}  // namespace torch_npu::check

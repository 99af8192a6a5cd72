// What the forms of the attention core share.
#pragma once

#include "ops/attention/core.h"

namespace torch_npu::ops::attention {

// Returns the page table as contiguous int32 in host memory, or an undefined tensor if there is none.
Tensor check_forward(const Problem& problem, const Outputs& outputs);

void check_backward(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients);

// The tuned form for CUDA tensors.
void forward_cuda(const Problem& problem, const Outputs& outputs);
void backward_cuda(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients);

// Does nothing if `gradient` is undefined. It needs no scores, so there is no tuned form.
void add_sink_gradient(const Problem& problem, const Outputs& saved, const Tensor& grad, const Tensor& gradient);

// A range of a dimension that may be broadcast.
inline Tensor part(const Tensor& tensor, int64_t dim, int64_t first, int64_t count) {
  return tensor.size(dim) == 1 ? tensor.narrow(dim, 0, std::min<int64_t>(count, 1)) : tensor.narrow(dim, first, count);
}

// A view with leading dimensions of 1 added.
inline Tensor with_four_dimensions(Tensor tensor) {
  while (tensor.dim() < 4) {
    tensor = tensor.unsqueeze(0);
  }
  return tensor;
}

}  // namespace torch_npu::ops::attention

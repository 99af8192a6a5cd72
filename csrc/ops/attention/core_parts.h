// What the plain and tuned forms of the attention core share.
#pragma once

#include "ops/attention/core.h"

namespace torch_npu::ops::attention {

// Returns the page table as contiguous int32 in host memory, or an undefined tensor if there is none.
Tensor check_forward(const Problem& problem, const Outputs& outputs);

void check_backward(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients);

// Does nothing if `gradient` is undefined. It needs no scores, so there is no tuned form.
void add_sink_gradient(const Problem& problem, const Outputs& saved, const Tensor& grad, const Tensor& gradient);

// A view with leading dimensions of 1 added.
inline Tensor with_four_dimensions(Tensor tensor) {
  while (tensor.dim() < 4) {
    tensor = tensor.unsqueeze(0);
  }
  return tensor;
}

}  // namespace torch_npu::ops::attention

// Convolutions of half types through PyTorch's float kernels, one panel of the weights at a time, rounded once.
#pragma once

#include <array>

#include "ops/common.h"

namespace torch_npu::ops {

// What ATen's convolutions take besides tensors.
struct ConvolutionOptions {
  c10::IntArrayRef stride;
  c10::IntArrayRef padding;
  c10::IntArrayRef dilation;
  bool transposed;
  c10::IntArrayRef output_padding;
  int64_t groups;
};

using ConvolutionGradients = std::tuple<Tensor, Tensor, Tensor>;  // of the input, the weight and the bias

// The weight has at least three dimensions, and the bias may be undefined. Other bad shapes are left for PyTorch to
// refuse.
Tensor convolve_by_panels(const Tensor& input, const Tensor& weight, const Tensor& bias,
                          const ConvolutionOptions& options);

ConvolutionGradients convolve_backward_by_panels(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                 const ConvolutionOptions& options, std::array<bool, 3> wanted);

}  // namespace torch_npu::ops

// Convolutions of half types through the float ones, one panel of the weights at a time, rounded once.
#pragma once

#include "ops/convolution/convolution.h"

namespace torch_npu::ops {

// The weight has at least three dimensions, and the bias may be undefined. Other bad shapes are left for PyTorch to
// refuse.
Tensor convolve_by_panels(const Tensor& input, const Tensor& weight, const Tensor& bias,
                          const ConvolutionOptions& options);

ConvolutionGradients convolve_backward_by_panels(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                 const ConvolutionOptions& options, std::array<bool, 3> wanted);

}  // namespace torch_npu::ops

// The convolution that operators share on the CPU engine: the fastest of our ways and PyTorch's for its arguments.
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

inline int64_t output_channels(const Tensor& weight, const ConvolutionOptions& options) {
  return options.transposed ? weight.size(1) * options.groups : weight.size(0);
}

using ConvolutionGradients = std::tuple<Tensor, Tensor, Tensor>;  // of the input, the weight and the bias

// The bias may be undefined. Bad arguments get PyTorch's errors.
Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options);

ConvolutionGradients convolve_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                       const ConvolutionOptions& options, std::array<bool, 3> wanted);

}  // namespace torch_npu::ops

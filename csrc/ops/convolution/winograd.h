// 3 x 3 float convolutions of stride 1, with less than half the multiplications.
#pragma once

#include "ops/convolution/convolution.h"

namespace torch_npu::ops {

// Whether the arguments are valid, of that kind, and large enough to pay for the transforms. `bias` and `grad` may be
// undefined.
bool prefers_winograd(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& grad,
                      const ConvolutionOptions& options);

Tensor winograd(const Tensor& input, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options);

ConvolutionGradients winograd_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                       std::array<bool, 3> wanted);

}  // namespace torch_npu::ops

// ATen's convolutions: the choice between our ways of computing one and PyTorch's.
#include <ATen/ops/_convolution.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "ops/convolution/panels.h"
#include "ops/matmul/gemm.h"
#include "ops/operator.h"

namespace torch_npu::ops {
namespace {

using c10::IntArrayRef;

// `other` may be undefined.
bool is_one_dtype(const Tensor& input, const Tensor& weight, const Tensor& other) {
  return weight.scalar_type() == input.scalar_type() &&
         (!other.defined() || other.scalar_type() == input.scalar_type());
}

bool needs_widening(const Tensor& input, const Tensor& weight) {
  return at::isReducedFloatingType(input.scalar_type()) && kernel_dtype(input) && weight.dim() >= 3 &&
         !has_native_products(input.scalar_type());
}

Tensor forward(const Tensor& input, const Tensor& weight, const OptionalTensor& maybe_bias, IntArrayRef stride,
               IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups) {
  const ConvolutionOptions options{stride, padding, dilation, transposed, output_padding, groups};
  const Tensor bias = maybe_bias.value_or(Tensor());
  if (is_one_dtype(input, weight, bias) && needs_widening(input, weight)) {
    return convolve_by_panels(input, weight, bias, options);
  }
  return at::convolution(input, weight, maybe_bias, stride, padding, dilation, transposed, output_padding, groups);
}

// What traced models call. The flags are for cuDNN.
Tensor traced_forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef stride,
                      IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                      int64_t groups, bool /*benchmark*/, bool /*deterministic*/, bool /*cudnn*/, bool /*tf32*/) {
  return forward(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups);
}

ConvolutionGradients backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                              at::OptionalIntArrayRef bias_sizes, IntArrayRef stride, IntArrayRef padding,
                              IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups,
                              std::array<bool, 3> wanted) {
  const ConvolutionOptions options{stride, padding, dilation, transposed, output_padding, groups};
  if (is_one_dtype(input, weight, grad) && needs_widening(input, weight)) {
    return convolve_backward_by_panels(grad, input, weight, options, wanted);
  }
  return at::convolution_backward(grad, input, weight, bias_sizes, stride, padding, dilation, transposed,
                                  output_padding, groups, wanted);
}

const bool registered = tune_aten<at::_ops::convolution, forward>() &&
                        tune_aten<at::_ops::_convolution, traced_forward>() &&
                        tune_aten<at::_ops::convolution_backward, backward>();

}  // namespace
}  // namespace torch_npu::ops

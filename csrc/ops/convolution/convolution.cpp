#include "ops/convolution/convolution.h"

#include <ATen/ops/_convolution.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "ops/convolution/panels.h"
#include "ops/convolution/winograd.h"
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

Tensor forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef stride,
               IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups) {
  return convolve(input, weight, bias.value_or(Tensor()),
                  {stride, padding, dilation, transposed, output_padding, groups});
}

// What traced models call. The flags are for cuDNN.
template <auto kForward>
Tensor traced(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef stride,
              IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups,
              bool /*benchmark*/, bool /*deterministic*/, bool /*cudnn*/, bool /*tf32*/) {
  return kForward(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups);
}

ConvolutionGradients backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                              at::OptionalIntArrayRef /*bias_sizes*/, IntArrayRef stride, IntArrayRef padding,
                              IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups,
                              std::array<bool, 3> wanted) {
  return convolve_backward(grad, input, weight, {stride, padding, dilation, transposed, output_padding, groups},
                           wanted);
}

const bool registered = tune_aten<at::_ops::convolution, forward>() &&
                        Operator(std::string("_npu_aten::") + at::_ops::_convolution::schema_str)
                            .shapes<traced<at::convolution>>()
                            .plain<traced<at::convolution>>()
                            .cpu<traced<forward>>()
                            .done() &&
                        tune_aten<at::_ops::convolution_backward, backward>();

}  // namespace

Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options) {
  if (is_one_dtype(input, weight, bias)) {
    if (needs_widening(input, weight)) {
      return convolve_by_panels(input, weight, bias, options);
    }
    if (prefers_winograd(input, weight, bias, {}, options)) {
      return winograd(input, weight, bias, options);
    }
  }
  return at::convolution(input, weight, bias, options.stride, options.padding, options.dilation, options.transposed,
                         options.output_padding, options.groups);
}

ConvolutionGradients convolve_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                       const ConvolutionOptions& options, std::array<bool, 3> wanted) {
  if (is_one_dtype(input, weight, grad)) {
    if (needs_widening(input, weight)) {
      return convolve_backward_by_panels(grad, input, weight, options, wanted);
    }
    if (prefers_winograd(input, weight, {}, grad, options)) {
      return winograd_backward(grad, input, weight, wanted);
    }
  }
  // Not the gradient's channels: with no input channels it has none either.
  const c10::DimVector bias_sizes{weight.dim() > 1 ? output_channels(weight, options) : 0};
  return at::convolution_backward(grad, input, weight, IntArrayRef(bias_sizes), options.stride, options.padding,
                                  options.dilation, options.transposed, options.output_padding, options.groups, wanted);
}

}  // namespace torch_npu::ops

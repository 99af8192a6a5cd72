#include "ops/convolution/winograd.h"

#include <ATen/ops/empty_like.h>

#include "kernels/winograd.h"

namespace torch_npu::ops {
namespace {

// With fewer channels the transforms of the images outweigh the saving, and with fewer pixels that of the weights.
// PyTorch's kernels are harder to beat on channels-last images, which they need not reorder.
constexpr int64_t kMinChannels = 64;
constexpr int64_t kMinChannelsLast = 128;
constexpr int64_t kMinPixels = 512;
constexpr int64_t kMinSide = 4;

// One number stands for both axes.
bool is_within(c10::IntArrayRef option, int64_t low, int64_t high) {
  return (option.size() == 1 || option.size() == 2) &&
         std::ranges::all_of(option, [&](int64_t value) { return value >= low && value <= high; });
}

c10::DimVector output_shape(const Tensor& input, const Tensor& weight, const ConvolutionOptions& options) {
  return {input.size(0), weight.size(0), input.size(2) + 2 * options.padding.front() - 2,
          input.size(3) + 2 * options.padding.back() - 2};
}

// As in PyTorch, either argument can ask for channels-last results.
at::MemoryFormat result_format(const Tensor& input, const Tensor& weight) {
  return input.suggest_memory_format() == at::MemoryFormat::ChannelsLast ? at::MemoryFormat::ChannelsLast
                                                                         : weight.suggest_memory_format();
}

Tensor dense(const Tensor& images) { return images.contiguous(images.suggest_memory_format()); }

template <class Float>
kernels::Images<Float> describe(Float* data, const Tensor& images) {
  return {data, !images.is_contiguous(), images.size(0), images.size(1), images.size(2), images.size(3)};
}

kernels::Images<const float> reading(const Tensor& images) { return describe(images.const_data_ptr<float>(), images); }
kernels::Images<float> writing(const Tensor& images) { return describe(images.mutable_data_ptr<float>(), images); }

template <class Float>
kernels::Filters<Float> filters(Float* data, const Tensor& weight) {
  return {data, weight.stride(0), weight.stride(1), weight.stride(2), weight.stride(3)};
}

}  // namespace

bool prefers_winograd(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& grad,
                      const ConvolutionOptions& options) {
  if (input.scalar_type() != at::kFloat || input.dim() != 4 || weight.dim() != 4 || options.transposed ||
      options.groups != 1 || !is_within(options.stride, 1, 1) || !is_within(options.dilation, 1, 1) ||
      !is_within(options.padding, 0, 2) || weight.sizes().slice(1) != c10::IntArrayRef{input.size(1), 3, 3}) {
    return false;
  }
  const c10::DimVector shape = output_shape(input, weight, options);
  const bool channels_last = result_format(input, weight) == at::MemoryFormat::ChannelsLast;
  return (!bias.defined() || bias.sizes() == c10::IntArrayRef{shape[1]}) &&
         (!grad.defined() || grad.sizes() == c10::IntArrayRef(shape)) &&
         std::min(input.size(1), shape[1]) >= (channels_last ? kMinChannelsLast : kMinChannels) &&
         std::min(shape[2], shape[3]) >= kMinSide && shape[0] * shape[2] * shape[3] >= kMinPixels;
}

Tensor winograd(const Tensor& input, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options) {
  Tensor y = at::empty(output_shape(input, weight, options), input.options(), result_format(input, weight));
  const Tensor x = dense(input);
  const Tensor shift = bias.defined() ? bias.contiguous() : bias;
  kernels::launch(kernels::Winograd{reading(x), filters(weight.const_data_ptr<float>(), weight),
                                    shift.defined() ? shift.const_data_ptr<float>() : nullptr, writing(y)});
  return y;
}

ConvolutionGradients winograd_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                       std::array<bool, 3> wanted) {
  const Tensor dy = dense(grad);
  Tensor dx;
  Tensor dweight;
  if (wanted[0]) {
    // The convolution of dy with the filters turned round, and their inputs and outputs exchanged.
    const auto w = filters(weight.const_data_ptr<float>(), weight);
    const kernels::Filters<const float> turned{w.data + 2 * (w.row_stride + w.column_stride), w.input_stride,
                                               w.output_stride, -w.row_stride, -w.column_stride};
    dx = at::empty(input.sizes(), input.options(), result_format(input, weight));
    kernels::launch(kernels::Winograd{reading(dy), turned, nullptr, writing(dx)});
  }
  if (wanted[1]) {
    const Tensor x = dense(input);
    dweight = at::empty_like(weight);
    kernels::launch(
        kernels::WinogradWeightGradient{reading(x), reading(dy), filters(dweight.mutable_data_ptr<float>(), dweight)});
  }
  return {dx, dweight, wanted[2] ? dy.sum({0, 2, 3}) : Tensor()};
}

}  // namespace torch_npu::ops

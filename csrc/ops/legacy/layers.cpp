// Deprecated names for convolutions, products, activations and reductions.
#include <ATen/ops/arange.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/full.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>

#include "ops/legacy/composite.h"

namespace torch_npu::ops::this_file {
namespace {

using c10::IntArrayRef;
using c10::SymIntArrayRef;
using legacy::composite;
using legacy::composite_with_out;

// Upstream reads one number for each spatial dimension, and programs pass more, such as a padding for each side.
IntArrayRef spatial(IntArrayRef numbers, const Tensor& input) {
  return numbers.slice(0, std::min<size_t>(numbers.size(), input.dim() - 2));
}

// The input has from kLeast to kMost dimensions.
template <int64_t kLeast, int64_t kMost>
Tensor convolve(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef stride,
                IntArrayRef padding, IntArrayRef dilation, int64_t groups) {
  check_rank("convolution", "input", input, kLeast, kMost);
  return at::convolution(input, weight, bias, spatial(stride, input), spatial(padding, input), spatial(dilation, input),
                         /*transposed=*/false, c10::DimVector(input.dim() - 2, 0), groups);
}

// Those of the input, the weight and the bias. One that `wanted` leaves out is undefined.
std::tuple<Tensor, Tensor, Tensor> convolution_gradients(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                                         IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                                         int64_t groups, std::array<bool, 3> wanted) {
  constexpr const char* kOp = "npu_conv2d_backward";
  check_rank(kOp, "input", input, 4);
  check_rank(kOp, "weight", weight, 4);
  // ATen trusts the gradient's shape. An empty batch gives it without any work.
  const Tensor none = convolve<4, 4>(input.slice(0, 0, 0), weight, std::nullopt, stride, padding, dilation, groups);
  check_shape(kOp, "grad_output", grad, {input.sym_size(0), none.sym_size(1), none.sym_size(2), none.sym_size(3)});
  return at::convolution_backward_symint(
      grad, input, weight, weight.sym_sizes().slice(0, 1), c10::fromIntArrayRefSlow(spatial(stride, input)),
      c10::fromIntArrayRefSlow(spatial(padding, input)), c10::fromIntArrayRefSlow(spatial(dilation, input)),
      /*transposed=*/false, {0, 0}, groups, wanted);
}

template <int64_t kLeast, int64_t kMost>
Tensor convolve_transposed(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, IntArrayRef padding,
                           IntArrayRef output_padding, IntArrayRef stride, IntArrayRef dilation, int64_t groups) {
  check_rank("convolution", "input", input, kLeast, kMost);
  return at::convolution(input, weight, bias, stride, padding, dilation, /*transposed=*/true, output_padding, groups);
}

Tensor dense(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  check_rank("npu_linear", "input", input, 2);
  check_rank("npu_linear", "weight", weight, 2);
  return at::linear(input, weight, bias);
}

// `output_sizes` sums the batch dimensions that it lacks or has as 1, as the gradient of a broadcast operand needs.
Tensor batched_product(const Tensor& input, const Tensor& mat2, SymIntArrayRef output_sizes) {
  TORCH_CHECK(input.scalar_type() != at::kChar && mat2.scalar_type() != at::kChar,
              "npu_bmmV2: expected operands other than int8, but got ", input.scalar_type(), " and ",
              mat2.scalar_type());
  if (output_sizes.empty() && (input.dim() != 1 || mat2.dim() != 1)) {
    return input.matmul(mat2);
  }
  const Tensor product =
      (input.dim() == 1 ? input.unsqueeze(0) : input).matmul(mat2.dim() == 1 ? mat2.unsqueeze(1) : mat2);
  return output_sizes.empty() ? product : product.sum_to_size_symint(output_sizes);
}

Tensor normalize(const Tensor& input, SymIntArrayRef normalized_shape, const OptionalTensor& weight,
                 const OptionalTensor& bias, double eps) {
  return at::layer_norm_symint(input, normalized_shape, weight, bias, eps);
}

template <bool kLargest>
std::tuple<Tensor, Tensor> extreme(const Tensor& input, int64_t dim, bool keepdim) {
  const auto [values, indices] = kLargest ? input.max(dim, keepdim) : input.min(dim, keepdim);
  return {values, indices.to(at::kInt)};
}

Tensor sorted(const Tensor& input, int64_t dim, bool descending) { return std::get<0>(input.sort(dim, descending)); }

// `num_classes` is upstream's name for the position of the new dimension.
Tensor encode(const Tensor& input, int64_t num_classes, int64_t depth, const at::Scalar& on_value,
              const at::Scalar& off_value) {
  check_choice("npu_one_hot", "depth", depth, 0, std::numeric_limits<int32_t>::max());
  check_choice("npu_one_hot", "num_classes, which is an axis,", num_classes, -1, input.dim());
  const Tensor classes = at::arange(depth, input.options().dtype(at::kInt));
  const Tensor hot = input.to(at::kInt).unsqueeze(-1).eq(classes).movedim(-1, num_classes);
  return at::full_symint(hot.sym_sizes(), off_value, input.options().dtype(at::kFloat)).masked_fill_(hot, on_value);
}

Tensor mish_of(const Tensor& input) { return at::mish(input); }

Tensor silu_of(const Tensor& input) { return at::silu(input); }

Tensor silu_in_place(const Tensor& input) {
  Tensor written = input;
  return at::silu_(written);
}

const std::string kConvolution =
    "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups";
const std::string kTransposed =
    "(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding, int[] stride, int[] dilation, "
    "int groups) -> Tensor";
const std::string kExtreme = ".dim(Tensor input, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)";

const bool registered =
    composite_with_out<convolve<4, 4>>("npu_conv2d", kConvolution) &&
    composite<convolution_gradients>(
        "npu_conv2d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] stride, int[] padding, "
        "int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)") &&
    composite_with_out<convolve<5, 5>>("npu_conv3d", kConvolution) &&
    composite<convolve<4, 5>>("npu_convolution(" + kConvolution + ") -> Tensor") &&
    composite<convolve_transposed<4, 4>>("npu_conv_transpose2d" + kTransposed) &&
    composite<convolve_transposed<4, 5>>("npu_convolution_transpose" + kTransposed) &&
    composite<dense>("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor") &&
    composite<batched_product>("npu_bmmV2(Tensor input, Tensor mat2, SymInt[] output_sizes) -> Tensor") &&
    composite<normalize>(
        "npu_layer_norm_eval(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
        "float eps=1e-05) -> Tensor") &&
    composite<extreme<true>>("npu_max" + kExtreme) && composite<extreme<false>>("npu_min" + kExtreme) &&
    composite_with_out<sorted>("npu_sort_v2", "Tensor input, int dim=-1, bool descending=False") &&
    composite<encode>(
        "npu_one_hot(Tensor input, int num_classes=-1, int depth=1, Scalar on_value=1, Scalar off_value=0) -> "
        "Tensor") &&
    composite<mish_of>("npu_mish(Tensor input) -> Tensor") && composite<silu_of>("npu_silu(Tensor input) -> Tensor") &&
    composite<silu_in_place>("npu_silu_(Tensor(a!) input) -> Tensor(a!)");

}  // namespace
}  // namespace torch_npu::ops::this_file

// Operators that PyTorch implements only for accelerators, or fuses for them, restated in other npu operators.
#include <ATen/TensorOperators.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/fused_ops.h"

namespace torch_npu::this_file {
namespace {

using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::IntArrayRef;
using OptionalTensor = std::optional<Tensor>;

Tensor& write(const char* op, const Tensor& result, Tensor& out) {
  TORCH_CHECK(out.device() == result.device() && out.dtype() == result.dtype(), op, ": expected an output of dtype ",
              result.dtype(), " on ", result.device(), ", but got ", out.dtype(), " on ", out.device());
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

// `keep` is the probability of keeping an element.
std::tuple<Tensor, Tensor> fused_dropout(const Tensor& self, double keep, std::optional<at::Generator> generator) {
  TORCH_CHECK(keep >= 0 && keep <= 1, "_fused_dropout: expected a probability from 0 to 1, but got ", keep);
  Tensor mask = at::empty_like(self, self.options().dtype(at::kByte)).bernoulli_(keep, std::move(generator));
  return {self.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

Tensor masked_scale(const Tensor& self, const Tensor& mask, double scale) {
  TORCH_CHECK(mask.scalar_type() == at::kByte, "_masked_scale: expected a uint8 mask, but got ", mask.scalar_type());
  return self.mul(mask).mul_(scale);
}

// Half products may keep their fp32 accumulator as the result.
void check_out_dtype(const char* op, const Tensor& a, const Tensor& b, ScalarType out_dtype) {
  TORCH_CHECK(a.dtype() == b.dtype(), op, ": expected matrices of one dtype, but got ", a.dtype(), " and ", b.dtype());
  const bool half = a.scalar_type() == at::kHalf || a.scalar_type() == at::kBFloat16;
  TORCH_CHECK(out_dtype == a.scalar_type() || (half && out_dtype == at::kFloat), op,
              ": expected out_dtype to be the matrices' dtype, or float32 for half ones, but got ", out_dtype, " for ",
              a.scalar_type());
}

template <bool kBatched>
Tensor product(const Tensor& a, const Tensor& b, ScalarType dtype) {
  check_out_dtype(kBatched ? "bmm" : "mm", a, b, dtype);
  return kBatched ? at::bmm(a.to(dtype), b.to(dtype)) : at::mm(a.to(dtype), b.to(dtype));
}

template <bool kBatched>
Tensor& product_out(const Tensor& a, const Tensor& b, ScalarType dtype, Tensor& out) {
  return write(kBatched ? "bmm" : "mm", product<kBatched>(a, b, dtype), out);
}

template <bool kBatched>
Tensor affine(const Tensor& self, const Tensor& a, const Tensor& b, ScalarType dtype, const Scalar& beta,
              const Scalar& alpha) {
  const char* op = kBatched ? "baddbmm" : "addmm";
  check_out_dtype(op, a, b, dtype);
  TORCH_CHECK(self.scalar_type() == dtype || self.dtype() == a.dtype(), op, ": expected self to be ", dtype, " or ",
              a.scalar_type(), ", but got ", self.scalar_type());
  return kBatched ? at::baddbmm(self.to(dtype), a.to(dtype), b.to(dtype), beta, alpha)
                  : at::addmm(self.to(dtype), a.to(dtype), b.to(dtype), beta, alpha);
}

template <bool kBatched>
Tensor& affine_out(const Tensor& self, const Tensor& a, const Tensor& b, ScalarType dtype, const Scalar& beta,
                   const Scalar& alpha, Tensor& out) {
  return write(kBatched ? "baddbmm" : "addmm", affine<kBatched>(self, a, b, dtype, beta, alpha), out);
}

// The CPU's kernel would use its own matrix product instead of ours.
Tensor addmm_activation(const Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta, const Scalar& alpha,
                        bool use_gelu) {
  Tensor result = at::addmm(self, a, b, beta, alpha);
  return use_gelu ? at::gelu_(result) : result.relu_();
}

template <int64_t kAxes>
Tensor depthwise(const Tensor& self, const Tensor& weight, IntArrayRef kernel_size, const OptionalTensor& bias,
                 IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation) {
  TORCH_CHECK(weight.dim() == kAxes + 2 && weight.sizes().slice(2) == kernel_size, "conv_depthwise", kAxes,
              "d: expected a weight of rank ", kAxes + 2, " that ends in ", kernel_size, ", but got ", weight.sizes());
  const bool batched = self.dim() != kAxes + 1;
  const Tensor input = batched ? self : self.unsqueeze(0);
  const Tensor result = at::convolution(input, weight, bias, stride, padding, dilation, /*transposed=*/false,
                                        c10::DimVector(kAxes, 0), /*groups=*/input.size(1));
  return batched ? result : result.squeeze(0);
}

Tensor& depthwise_out(const Tensor& self, const Tensor& weight, IntArrayRef kernel_size, const OptionalTensor& bias,
                      IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, Tensor& out) {
  return write("conv_depthwise2d", depthwise<2>(self, weight, kernel_size, bias, stride, padding, dilation), out);
}

// With n = x * rstd and g = dy * weight: dx = rstd * (g - n * mean(g * n)), and dweight sums dy * n over the rows.
std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& input, IntArrayRef shape,
                                             const Tensor& rstd, const OptionalTensor& weight,
                                             std::array<bool, 2> wanted) {
  const int64_t leading = input.dim() - std::ssize(shape);
  TORCH_CHECK(leading >= 0 && input.sizes().slice(leading) == shape && grad.sizes() == input.sizes(),
              "_fused_rms_norm_backward: expected an input and a gradient of one shape that ends in ", shape,
              ", but got ", input.sizes(), " and ", grad.sizes());
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, leading));
  const int64_t width = c10::multiply_integers(shape);
  const bool weighted = weight.has_value() && weight->defined();
  const Tensor scale = rstd.reshape({rows, 1});
  const Tensor dy = grad.reshape({rows, width}).to(scale.options());
  const Tensor normalized = input.reshape({rows, width}) * scale;
  Tensor input_grad;
  Tensor weight_grad;
  if (wanted[0]) {
    const Tensor g = weighted ? dy * weight->reshape({width}) : dy;
    input_grad = (scale * (g - normalized * (g * normalized).mean(1, true))).to(input.options()).reshape(input.sizes());
  }
  if (wanted[1] && weighted) {
    weight_grad = (dy * normalized).sum(0).to(weight->options()).reshape(shape);
  }
  return {input_grad, weight_grad};
}

void choose_rms_norm_backward(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  static const auto restated = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(rms_norm_backward));
  static const Plan plan(op);
  can_run_fused(op, plan, *stack) ? run_on_engine(op, plan, *stack) : restated.callBoxed(op, keys, stack);
}

Tensor copy_from(const Tensor& self, const Tensor& destination, bool non_blocking) {
  return destination.copy_(self, non_blocking);
}

Tensor copy_from_and_resize(const Tensor& self, const Tensor& destination) {
  return destination.resize_(self.sizes()).copy_(self);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_dropout", TORCH_FN(fused_dropout));
  m.impl("_masked_scale", TORCH_FN(masked_scale));
  m.impl("mm.dtype", TORCH_FN(product<false>));
  m.impl("mm.dtype_out", TORCH_FN(product_out<false>));
  m.impl("bmm.dtype", TORCH_FN(product<true>));
  m.impl("bmm.dtype_out", TORCH_FN(product_out<true>));
  m.impl("addmm.dtype", TORCH_FN(affine<false>));
  m.impl("addmm.dtype_out", TORCH_FN(affine_out<false>));
  m.impl("baddbmm.dtype", TORCH_FN(affine<true>));
  m.impl("baddbmm.dtype_out", TORCH_FN(affine_out<true>));
  m.impl("_addmm_activation", TORCH_FN(addmm_activation));
  m.impl("_conv_depthwise2d", TORCH_FN(depthwise<2>));
  m.impl("_conv_depthwise2d.out", TORCH_FN(depthwise_out));
  m.impl("conv_depthwise3d", TORCH_FN(depthwise<3>));
  m.impl("_fused_rms_norm_backward", torch::CppFunction::makeFromBoxedFunction<&choose_rms_norm_backward>());
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
}

// PyTorch's gradient formulas for these leave out the groups.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_conv_depthwise2d", TORCH_FN(depthwise<2>));
  m.impl("conv_depthwise3d", TORCH_FN(depthwise<3>));
}

}  // namespace
}  // namespace torch_npu::this_file

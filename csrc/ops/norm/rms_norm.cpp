// RMS normalisation over the trailing dimensions that gamma has:
//   rstd = (mean(x^2) + epsilon)^-1/2,  y = x * rstd * gamma
// rstd keeps those dimensions as 1. It and dgamma are float32, or float64 for a float64 x.
#include "kernels/rms_norm.h"

#include "ops/common.h"
#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

// Checks x and gamma, and returns the shape of rstd.
c10::SymDimVector rstd_shape(const char* op, const Tensor& self, const Tensor& gamma) {
  check_floating(op, "the input", self);
  check_floating(op, "gamma", gamma);
  TORCH_CHECK(gamma.dim() <= self.dim(), op, ": the gamma shape should not be bigger than the input's, but got ",
              gamma.sym_sizes(), " and ", self.sym_sizes());
  const int64_t leading = self.dim() - gamma.dim();
  check_shape(op, "gamma", gamma, self.sym_sizes().slice(leading));
  c10::SymDimVector shape(self.sym_sizes().slice(0, leading));
  shape.append(gamma.dim(), 1);
  return shape;
}

// [rows, columns] in the compute dtype.
Tensor as_rows(const Tensor& tensor, c10::SymIntArrayRef rstd_shape, const Tensor& gamma) {
  return widen(tensor).reshape_symint({c10::multiply_integers(rstd_shape), gamma.sym_numel()});
}

// The kernels read gamma in x's dtype or in float32.
Tensor kernel_gamma(const Tensor& gamma, const Tensor& self) {
  return (gamma.scalar_type() == self.scalar_type() ? gamma : gamma.to(at::kFloat)).contiguous();
}

kernels::RmsNormShape kernel_shape(kernels::Dtype dtype, const Tensor& gamma, const Tensor& rstd) {
  return {dtype, gamma.scalar_type() == at::kFloat, rstd.numel(), gamma.numel()};
}

namespace backward {

constexpr const char* kOp = "npu_rms_norm_backward";

c10::SymDimVector check(const Tensor& dy, const Tensor& self, const Tensor& gamma, const Tensor& rstd) {
  c10::SymDimVector shape = rstd_shape(kOp, self, gamma);
  check_gradient(kOp, "dy", dy, self);
  check_floating(kOp, "rstd", rstd);
  TORCH_CHECK(rstd.sym_numel() == c10::multiply_integers(shape), kOp, ": expected rstd to have shape ",
              c10::SymIntArrayRef(shape), ", but got ", rstd.sym_sizes());
  return shape;
}

std::tuple<Tensor, Tensor> outputs(const Tensor& dy, const Tensor& self, const Tensor& gamma, const Tensor& rstd) {
  check(dy, self, gamma, rstd);
  return {new_output(self, self.sym_sizes()), new_output(self, gamma.sym_sizes(), compute_dtype(self))};
}

std::tuple<Tensor, Tensor> plain(const Tensor& dy, const Tensor& self, const Tensor& gamma, const Tensor& rstd) {
  const c10::SymDimVector shape = check(dy, self, gamma, rstd);
  const Tensor grad = as_rows(dy, shape, gamma);
  const Tensor scale = rstd.to(grad.scalar_type()).flatten().unsqueeze(1);
  const Tensor normalized = as_rows(self, shape, gamma) * scale;
  const Tensor g = grad * gamma.to(grad.scalar_type()).flatten();
  const Tensor dx = (g - normalized * (g * normalized).mean(1, /*keepdim=*/true)) * scale;
  return {dx.to(self.scalar_type()).reshape_as(self).contiguous(), (grad * normalized).sum(0).reshape_as(gamma)};
}

std::tuple<Tensor, Tensor> tuned(const Tensor& dy, const Tensor& self, const Tensor& gamma, const Tensor& rstd) {
  const auto dtype = kernel_dtype(self);
  if (!dtype || self.numel() == 0) {
    return plain(dy, self, gamma, rstd);
  }
  auto [dx, dgamma] = outputs(dy, self, gamma, rstd);
  const Tensor grad = dy.contiguous();
  const Tensor x = self.contiguous();
  const Tensor weight = kernel_gamma(gamma, self);
  const Tensor scale = rstd.to(at::kFloat).contiguous();
  Launcher(x).launch(kernels::RmsNormBackward{
      kernel_shape(*dtype, weight, scale), grad.const_data_ptr(), x.const_data_ptr(), weight.const_data_ptr(),
      scale.const_data_ptr<float>(), dx.mutable_data_ptr(), dgamma.mutable_data_ptr<float>()});
  return {dx, dgamma};
}

const bool registered =
    Operator("npu::npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cpu<tuned>()
        .cuda<on_gpu<tuned>>()
        .done({.arguments = {0, 1, 2, 3}, .results = {0, 1}});

}  // namespace backward

namespace forward {

constexpr const char* kOp = "npu_rms_norm";

std::tuple<Tensor, Tensor> outputs(const Tensor& self, const Tensor& gamma, double /*epsilon*/) {
  const c10::SymDimVector shape = rstd_shape(kOp, self, gamma);
  return {new_output(self, self.sym_sizes()), new_output(self, shape, compute_dtype(self))};
}

std::tuple<Tensor, Tensor> plain(const Tensor& self, const Tensor& gamma, double epsilon) {
  const c10::SymDimVector shape = rstd_shape(kOp, self, gamma);
  const Tensor x = as_rows(self, shape, gamma);
  const Tensor rstd = (x.square().mean(1, /*keepdim=*/true) + epsilon).rsqrt();
  const Tensor y = x * rstd * gamma.to(x.scalar_type()).flatten();
  return {y.to(self.scalar_type()).reshape_as(self).contiguous(), rstd.reshape_symint(shape)};
}

std::tuple<Tensor, Tensor> tuned(const Tensor& self, const Tensor& gamma, double epsilon) {
  const auto dtype = kernel_dtype(self);
  if (!dtype || self.numel() == 0) {
    return plain(self, gamma, epsilon);
  }
  auto [y, rstd] = outputs(self, gamma, epsilon);
  const Tensor x = self.contiguous();
  const Tensor weight = kernel_gamma(gamma, self);
  Launcher(x).launch(kernels::RmsNorm{kernel_shape(*dtype, weight, rstd), static_cast<float>(epsilon),
                                      x.const_data_ptr(), weight.const_data_ptr(), y.mutable_data_ptr(),
                                      rstd.mutable_data_ptr<float>()});
  return {y, rstd};
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward::plain)>("npu::npu_rms_norm_backward");
  auto [dx, dgamma] =
      op.call(saved.grads[0], saved.arguments[0].toTensor(), saved.arguments[1].toTensor(), saved.results[1]);
  return {dx, dgamma};
}

const bool registered =
    Operator("npu::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cpu<tuned>()
        .cuda<on_gpu<tuned>>()
        .done({.arguments = {0, 1}, .formula = gradient, .saved_results = {1}});

}  // namespace forward

// Gemma's scale is 1 + gamma, which is not rounded to gamma's dtype.
namespace gemma {

template <auto kNorm>
std::tuple<Tensor, Tensor> run(const Tensor& self, const Tensor& gamma, double epsilon) {
  rstd_shape("npu_gemma_rms_norm", self, gamma);
  return kNorm(self, gamma.to(compute_dtype(self)) + 1, epsilon);
}

const bool registered =
    Operator("npu::npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
        .shapes<run<forward::outputs>>()
        .plain<run<forward::plain>>()
        .cpu<run<forward::tuned>>()
        .cuda<on_gpu<run<forward::tuned>>>()
        .done();

}  // namespace gemma

// Returns y, rstd and x = x1 + x2. It is the rounded x that is normalised, as in a model that adds first.
namespace add {

constexpr const char* kOp = "npu_add_rms_norm";
using Results = std::tuple<Tensor, Tensor, Tensor>;

c10::SymDimVector check(const Tensor& x1, const Tensor& x2, const Tensor& gamma) {
  c10::SymDimVector shape = rstd_shape(kOp, x1, gamma);
  check_gradient(kOp, "x2", x2, x1);
  return shape;
}

Results outputs(const Tensor& x1, const Tensor& x2, const Tensor& gamma, double /*epsilon*/) {
  const c10::SymDimVector shape = check(x1, x2, gamma);
  return {new_output(x1, x1.sym_sizes()), new_output(x1, shape, compute_dtype(x1)), new_output(x1, x1.sym_sizes())};
}

Results plain(const Tensor& x1, const Tensor& x2, const Tensor& gamma, double epsilon) {
  check(x1, x2, gamma);
  const Tensor x = (x1 + x2).contiguous();
  auto [y, rstd] = forward::plain(x, gamma, epsilon);
  return {y, rstd, x};
}

Results tuned(const Tensor& x1, const Tensor& x2, const Tensor& gamma, double epsilon) {
  const auto dtype = kernel_dtype(x1);
  if (!dtype || x1.numel() == 0) {
    return plain(x1, x2, gamma, epsilon);
  }
  auto [y, rstd, x] = outputs(x1, x2, gamma, epsilon);
  const Tensor first = x1.contiguous();
  const Tensor second = x2.contiguous();
  const Tensor weight = kernel_gamma(gamma, x1);
  const kernels::RmsNorm norm{kernel_shape(*dtype, weight, rstd),
                              static_cast<float>(epsilon),
                              first.const_data_ptr(),
                              weight.const_data_ptr(),
                              y.mutable_data_ptr(),
                              rstd.mutable_data_ptr<float>()};
  Launcher(x).launch(kernels::AddRmsNorm{norm, second.const_data_ptr(), x.mutable_data_ptr()});
  return {y, rstd, x};
}

const bool registered =
    Operator(
        "npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cpu<tuned>()
        .cuda<on_gpu<tuned>>()
        .done();

}  // namespace add

}  // namespace
}  // namespace torch_npu::ops::this_file

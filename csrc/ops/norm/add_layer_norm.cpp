// Layer normalisation of a sum, over the trailing dimensions that gamma has:
//   x = x1 + x2,  rstd = (variance(x) + epsilon)^-1/2,  y = (x - mean(x)) * rstd * gamma + beta
// mean and rstd end in one dimension of size 1. They, dgamma and dbeta are float32, or float64 for a float64 sum.
#include "kernels/layer_norm.h"
#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The operands that both directions have, checked.
class Problem {
 public:
  Problem(const char* op, const Tensor& x1, const Tensor& x2, const Tensor& gamma)
      : dtype(c10::promoteTypes(x1.scalar_type(), x2.scalar_type())),
        wide(dtype == at::kDouble ? at::kDouble : at::kFloat),
        columns_(gamma.sym_numel()) {
    check_floating(op, "x1", x1);
    check_floating(op, "x2", x2);
    check_floating(op, "gamma", gamma);
    check_shape(op, "x2", x2, x1.sym_sizes());
    TORCH_CHECK(gamma.dim() <= x1.dim(), op, ": expected gamma to have at most the dimensions of shape ",
                x1.sym_sizes(), ", but got ", gamma.sym_sizes());
    const int64_t leading = x1.dim() - gamma.dim();
    check_shape(op, "gamma", gamma, x1.sym_sizes().slice(leading));
    statistics_shape.append(x1.sym_sizes().begin(), x1.sym_sizes().begin() + leading);
    statistics_shape.emplace_back(1);
  }

  c10::SymInt rows() const { return c10::multiply_integers(statistics_shape); }
  Tensor as_rows(const Tensor& tensor) const { return tensor.to(wide).reshape_symint({rows(), columns_}); }
  Tensor as_vector(const Tensor& tensor) const { return tensor.to(wide).flatten(); }

  at::ScalarType dtype;  // of the sum
  at::ScalarType wide;
  c10::SymDimVector statistics_shape;

 private:
  c10::SymInt columns_;
};

Tensor contiguous_as(const Tensor& tensor, at::ScalarType dtype) { return tensor.to(dtype).contiguous(); }

namespace backward {

constexpr const char* kOp = "npu_add_layer_norm_backward";

Results outputs(const OptionalTensor& dy, const Tensor& x1, const Tensor& x2, const Tensor& rstd, const Tensor& mean,
                const Tensor& gamma, const OptionalTensor& dsum) {
  const Problem problem(kOp, x1, x2, gamma);
  for (const Tensor& grad : {dy.value_or(Tensor()), dsum.value_or(Tensor())}) {
    if (grad.defined()) {
      check_floating(kOp, "dy and dsum", grad);
      check_shape(kOp, "dy and dsum", grad, x1.sym_sizes());
    }
  }
  for (const Tensor* statistic : {&rstd, &mean}) {
    check_floating(kOp, "rstd and mean", *statistic);
    TORCH_CHECK(statistic->sym_numel() == problem.rows(), kOp, ": expected rstd and mean to have shape ",
                c10::SymIntArrayRef(problem.statistics_shape), ", but got ", statistic->sym_sizes());
  }
  return {new_output(x1, x1.sym_sizes()), new_output(x2, x1.sym_sizes()),
          new_output(x1, gamma.sym_sizes(), problem.wide), new_output(x1, gamma.sym_sizes(), problem.wide)};
}

// A missing gradient is zero.
Results plain(const OptionalTensor& dy, const Tensor& x1, const Tensor& x2, const Tensor& rstd, const Tensor& mean,
              const Tensor& gamma, const OptionalTensor& dsum) {
  const auto [dx1, dx2, dgamma, dbeta] = outputs(dy, x1, x2, rstd, mean, gamma, dsum);
  const Problem problem(kOp, x1, x2, gamma);
  const auto rows_or_zeros = [&](const Tensor& grad) {
    return problem.as_rows(grad.defined() ? grad : x1.new_zeros_symint(x1.sym_sizes()));
  };
  const Tensor grad = rows_or_zeros(dy.value_or(Tensor()));
  const Tensor scale = problem.as_vector(rstd).unsqueeze(1);
  const Tensor h = (problem.as_rows(x1) + problem.as_rows(x2) - problem.as_vector(mean).unsqueeze(1)) * scale;
  const Tensor g = grad * problem.as_vector(gamma);
  const Tensor through_norm = (g - g.mean(1, /*keepdim=*/true) - h * (g * h).mean(1, /*keepdim=*/true)) * scale;
  const Tensor dx = (through_norm + rows_or_zeros(dsum.value_or(Tensor()))).reshape_as(x1);
  return {dx1.copy_(dx), dx2.copy_(dx), dgamma.copy_((grad * h).sum(0).reshape_as(gamma)),
          dbeta.copy_(grad.sum(0).reshape_as(gamma))};
}

Results tuned(const OptionalTensor& dy, const Tensor& x1, const Tensor& x2, const Tensor& rstd, const Tensor& mean,
              const Tensor& gamma, const OptionalTensor& dsum) {
  const auto dtype = kernel_dtype(x1);
  const auto like_x1 = [&](const Tensor& t) { return t.defined() && t.scalar_type() == x1.scalar_type(); };
  Tensor grad = dy.value_or(Tensor());
  Tensor residual = dsum.value_or(Tensor());
  if (!dtype || x1.numel() == 0 || !like_x1(x2) || !like_x1(grad) || (residual.defined() && !like_x1(residual))) {
    return plain(dy, x1, x2, rstd, mean, gamma, dsum);
  }
  auto [dx1, dx2, dgamma, dbeta] = outputs(dy, x1, x2, rstd, mean, gamma, dsum);
  grad = grad.contiguous();
  residual = residual.defined() ? residual.contiguous() : residual;
  const Tensor first = x1.contiguous();
  const Tensor second = x2.contiguous();
  const Tensor weight = contiguous_as(gamma, at::kFloat);
  const Tensor centre = contiguous_as(mean, at::kFloat);
  const Tensor scale = contiguous_as(rstd, at::kFloat);
  const Tensor both = new_output(dgamma, {2, gamma.numel()});
  kernels::launch(kernels::AddLayerNormBackward{{*dtype, mean.numel(), gamma.numel(), first.const_data_ptr(),
                                                 second.const_data_ptr(), weight.const_data_ptr<float>()},
                                                centre.const_data_ptr<float>(),
                                                scale.const_data_ptr<float>(),
                                                grad.const_data_ptr(),
                                                residual.defined() ? residual.const_data_ptr() : nullptr,
                                                dx1.mutable_data_ptr(),
                                                dx2.mutable_data_ptr(),
                                                both.mutable_data_ptr<float>()});
  return {dx1, dx2, dgamma.copy_(both[0].view_as(gamma)), dbeta.copy_(both[1].view_as(gamma))};
}

const bool registered =
    Operator(
        "npu::npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean, "
        "Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cpu<tuned>()
        .done({.arguments = {0, 1, 2, 3, 4, 5, 6}, .results = {0, 1, 2, 3}});

}  // namespace backward

// Without additional_output the chip leaves the sum uninitialised. Here it is always written.
namespace forward {

constexpr const char* kOp = "npu_add_layer_norm";

Results outputs(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& beta, double /*epsilon*/,
                bool /*additional_output*/) {
  const Problem problem(kOp, x1, x2, gamma);
  check_floating(kOp, "beta", beta);
  check_shape(kOp, "beta", beta, gamma.sym_sizes());
  return {new_output(x1, x1.sym_sizes(), problem.dtype), new_output(x1, problem.statistics_shape, problem.wide),
          new_output(x1, problem.statistics_shape, problem.wide), new_output(x1, x1.sym_sizes(), problem.dtype)};
}

Results plain(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& beta, double epsilon,
              bool additional_output) {
  const auto [y, mean, rstd, sum] = outputs(x1, x2, gamma, beta, epsilon, additional_output);
  const Problem problem(kOp, x1, x2, gamma);
  const Tensor x = problem.as_rows(x1) + problem.as_rows(x2);
  const Tensor centre = x.mean(1, /*keepdim=*/true);
  const Tensor centred = x - centre;
  const Tensor scale = (centred.square().mean(1, /*keepdim=*/true) + epsilon).rsqrt();
  return {y.copy_((centred * scale * problem.as_vector(gamma) + problem.as_vector(beta)).reshape_as(y)),
          mean.copy_(centre.reshape_as(mean)), rstd.copy_(scale.reshape_as(rstd)), sum.copy_(x.reshape_as(sum))};
}

Results tuned(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& beta, double epsilon,
              bool additional_output) {
  auto [y, mean, rstd, sum] = outputs(x1, x2, gamma, beta, epsilon, additional_output);
  const auto dtype = kernel_dtype(y);
  if (!dtype || y.numel() == 0) {
    return plain(x1, x2, gamma, beta, epsilon, additional_output);
  }
  const Tensor first = contiguous_as(x1, y.scalar_type());
  const Tensor second = contiguous_as(x2, y.scalar_type());
  const Tensor weight = contiguous_as(gamma, at::kFloat);
  const Tensor bias = contiguous_as(beta, at::kFloat);
  kernels::launch(kernels::AddLayerNorm{{*dtype, mean.numel(), gamma.numel(), first.const_data_ptr(),
                                         second.const_data_ptr(), weight.const_data_ptr<float>()},
                                        bias.const_data_ptr<float>(),
                                        static_cast<float>(epsilon),
                                        y.mutable_data_ptr(),
                                        mean.mutable_data_ptr<float>(),
                                        rstd.mutable_data_ptr<float>(),
                                        sum.mutable_data_ptr()});
  return {y, mean, rstd, sum};
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward::plain)>("npu::npu_add_layer_norm_backward");
  const auto grad = [&](size_t i) { return saved.grads[i].defined() ? OptionalTensor(saved.grads[i]) : std::nullopt; };
  const std::vector<c10::IValue>& arguments = saved.arguments;
  auto [dx1, dx2, dgamma, dbeta] = op.call(grad(0), arguments[0].toTensor(), arguments[1].toTensor(), saved.results[2],
                                           saved.results[1], arguments[2].toTensor(), grad(1));
  return {dx1, dx2, dgamma, dbeta};
}

const bool registered =
    Operator(
        "npu::npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
        "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cpu<tuned>()
        .done({.arguments = {0, 1, 2, 3}, .results = {0, 3}, .formula = gradient, .saved_results = {1, 2}});

}  // namespace forward

}  // namespace
}  // namespace torch_npu::ops::this_file

// x = x1 + x2, and up to two quantisations of x * (mean(x^2) + epsilon)^-1/2 * gamma + beta, over the trailing
// dimensions that gamma has. The norm is of the sum before it is rounded.
#include "ops/launcher.h"
#include "ops/operator.h"
#include "ops/quant/quantizer.h"

namespace torch_npu::ops::this_file {
namespace {

using OptionalInt = std::optional<int64_t>;

struct Norm {
  const Tensor& x1;
  const Tensor& x2;
  const Tensor& gamma;
  const OptionalTensor& beta;
  double epsilon;

  // A gamma of [1, n] counts as [n].
  c10::SymIntArrayRef shape() const {
    return gamma.sym_sizes().slice(gamma.dim() == 2 && gamma.sym_size(0) == 1 ? 1 : 0);
  }
  int64_t rank() const { return static_cast<int64_t>(shape().size()); }
};

// One that is not wanted has undefined results.
struct Branch {
  Quantization how;
  Quantized out{};
};
using Branches = std::array<Branch, 2>;

void check_like_gamma(const char* op, const char* name, const OptionalTensor& values, const Tensor& gamma) {
  if (values) {
    check_real(op, name, *values);
    TORCH_CHECK(values->sym_numel() == gamma.sym_numel() || values->sym_numel() == 1, op, ": expected ", name,
                " to have one value or the shape of gamma, ", gamma.sym_sizes(), ", but got ", values->sym_sizes());
  }
}

// Returns x.
Tensor check_norm(const char* op, const Norm& norm) {
  check_floating(op, "x1", norm.x1);
  check_gradient(op, "x2", norm.x2, norm.x1);
  check_floating(op, "gamma", norm.gamma);
  const int64_t leading = norm.x1.dim() - norm.rank();
  TORCH_CHECK(leading >= 0 && norm.rank() > 0 && norm.shape() == norm.x1.sym_sizes().slice(leading), op,
              ": expected gamma to have the last dimensions of x1, ", norm.x1.sym_sizes(), ", but got shape ",
              norm.gamma.sym_sizes());
  check_like_gamma(op, "beta", norm.beta, norm.gamma);
  check_output_size(op, norm.x1.sym_sizes());
  return new_output(norm.x1, norm.x1.sym_sizes());
}

Tensor flat(const OptionalTensor& values) { return values ? values->flatten() : Tensor(); }

void plain(const Norm& norm, const Tensor& x, const Branches& branches) {
  const Tensor sum = widen(norm.x1) + widen(norm.x2);
  x.copy_(sum);
  const Tensor rows = sum.flatten(-norm.rank());
  const Tensor rstd = (rows.square().mean(-1, /*keepdim=*/true) + norm.epsilon).rsqrt();
  Tensor y = rows * rstd * norm.gamma.flatten().to(rows.scalar_type());
  if (norm.beta) {
    y += flat(norm.beta).to(rows.scalar_type());
  }
  for (const Branch& branch : branches) {
    if (branch.out.values.defined()) {
      quantize(Path::kPlain, y, branch.how, branch.out);
    }
  }
}

void normalize(Path path, const Norm& norm, const Tensor& x, const Branches& branches) {
  const auto dtype = kernel_dtype(x);
  if (path != Path::kTuned || !dtype || x.numel() == 0) {
    return plain(norm, x, branches);
  }
  const int64_t n = norm.gamma.numel();
  const Tensor x1 = norm.x1.contiguous();
  const Tensor x2 = norm.x2.contiguous();
  const Tensor gamma = kernel_vector(norm.gamma, n);
  const Tensor beta = kernel_vector(norm.beta.value_or(Tensor()), n);
  const KernelQuantizer first(branches[0].how, branches[0].out, n);
  const KernelQuantizer second(branches[1].how, branches[1].out, n);
  kernels::launch(kernels::AddRmsNormQuantize{{*dtype, x.numel() / n, n},
                                              static_cast<float>(norm.epsilon),
                                              x1.const_data_ptr(),
                                              x2.const_data_ptr(),
                                              data_or_null(gamma),
                                              data_or_null(beta),
                                              x.mutable_data_ptr(),
                                              {first.task(), second.task()}});
}

// Without scales2, y2 is zeros.
template <Path kPath>
std::tuple<Tensor, Tensor, Tensor> fixed(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& scales1,
                                         const OptionalTensor& zero_points1, const OptionalTensor& beta,
                                         const OptionalTensor& scales2, const OptionalTensor& zero_points2,
                                         int64_t axis, double epsilon, bool div_mode, OptionalInt dst_type) {
  const char* op = "npu_add_rms_norm_quant";
  const Norm norm{x1, x2, gamma, beta, epsilon};
  const Tensor x = check_norm(op, norm);
  TORCH_CHECK(axis == -1, op, ": expected axis to be -1, but got ", axis);
  const at::ScalarType dtype = dst_type ? parse_dtype(op, "dst_type", *dst_type) : at::kChar;
  TORCH_CHECK(dtype == at::kChar, op, ": expected dst_type to be int8, but got ", dtype);
  TORCH_CHECK(scales2 || !zero_points2, op, ": expected scales2 to go with zero_points2");
  check_like_gamma(op, "scales1", scales1, gamma);
  check_like_gamma(op, "zero_points1", zero_points1, gamma);
  check_like_gamma(op, "scales2", scales2, gamma);
  check_like_gamma(op, "zero_points2", zero_points2, gamma);
  const Tensor y1 = new_output(x1, x1.sym_sizes(), dtype);
  const Tensor y2 = new_output(x1, x1.sym_sizes(), dtype);
  if (kPath != Path::kShapes) {
    const QuantMode mode = div_mode ? QuantMode::kDivide : QuantMode::kMultiply;
    normalize(kPath, norm, x,
              {Branch{{mode, dtype, flat(scales1), flat(zero_points1)}, {y1}},
               Branch{{mode, dtype, flat(scales2), flat(zero_points2)}, {scales2 ? y2 : Tensor()}}});
    if (!scales2) {
      y2.zero_();
    }
  }
  return {y1, y2, x};
}

// A result that is not wanted is a scalar zero.
template <Path kPath>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> dynamic(const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                                                           const OptionalTensor& smooth_scale1,
                                                           const OptionalTensor& smooth_scale2,
                                                           const OptionalTensor& beta, double epsilon,
                                                           std::optional<std::array<bool, 2>> output_mask,
                                                           OptionalInt y_dtype) {
  const char* op = "npu_add_rms_norm_dynamic_quant";
  const Norm norm{x1, x2, gamma, beta, epsilon};
  const Tensor x = check_norm(op, norm);
  check_shape(op, "gamma", gamma, x1.sym_size(-1));
  const at::ScalarType dtype = dynamic_dtype(op, "y_dtype", y_dtype);
  const auto wanted = output_mask.value_or(std::array{true, smooth_scale1 && smooth_scale2});
  TORCH_CHECK(wanted[0] || wanted[1], op, ": expected output_mask to ask for y1 or y2, but got neither");
  const auto branch = [&](const char* name, const OptionalTensor& smooth_scale, bool computed) {
    TORCH_CHECK(computed || !smooth_scale, op, ": expected output_mask to ask for the result that ", name, " is for");
    check_like_gamma(op, name, smooth_scale, gamma);
    const Quantization how{QuantMode::kSymmetric, dtype, flat(smooth_scale)};
    return Branch{how, computed ? new_quantized(op, x1, x1.sym_sizes(), how) : Quantized{}};
  };
  Branches branches{branch("smooth_scale1", smooth_scale1, wanted[0]),
                    branch("smooth_scale2", smooth_scale2, wanted[1])};
  if (kPath != Path::kShapes) {
    normalize(kPath, norm, x, branches);
  }
  for (Branch& each : branches) {
    if (!each.out.values.defined()) {
      each.out = {new_output(x1, {}, dtype == kInt4 ? at::kInt : dtype).zero_(),
                  new_output(x1, {}, compute_dtype(x1)).zero_()};
    }
  }
  return {branches[0].out.values, branches[1].out.values, x, branches[0].out.scale, branches[1].out.scale};
}

const bool registered =
    Operator(
        "npu::npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1, "
        "Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06, "
        "bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)")
        .shapes<fixed<Path::kShapes>>()
        .plain<fixed<Path::kPlain>>()
        .cpu<fixed<Path::kTuned>>()
        .cuda<on_gpu<fixed<Path::kPlain>>>()
        .done() &&
    Operator(
        "npu::npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None, "
        "Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None, "
        "int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
        .shapes<dynamic<Path::kShapes>>()
        .plain<dynamic<Path::kPlain>>()
        .cpu<dynamic<Path::kTuned>>()
        .cuda<on_gpu<dynamic<Path::kPlain>>>()
        .done();

}  // namespace
}  // namespace torch_npu::ops::this_file

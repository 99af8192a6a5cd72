// SyncBatchNorm's backward pass: one rank's sums, and the input gradient from the sums of all ranks.
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/stack.h>

#include "ops/norm/channels.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

void check_common(const char* op, const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
                  const OptionalTensor& weight) {
  check_activations(op, input);
  check_gradient(op, "grad_out", grad_out, input);
  check_per_channel(op, "mean", mean, input);
  check_per_channel(op, "invstd", invstd, input);
  check_per_channel(op, "weight", weight, input);
}

// sum(dy), sum(dy * (x - mean)), and the gradients of weight and bias. Those not asked for are undefined.
namespace reduce {

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Results outputs(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
                const OptionalTensor& weight, bool input_g, bool weight_g, bool bias_g) {
  check_common("batch_norm_backward_reduce", grad_out, input, mean, invstd, weight);
  const auto make = [&](bool wanted) {
    return wanted ? new_per_channel(input, statistics_dtype(input, mean)) : Tensor();
  };
  return {make(input_g), make(input_g), make(weight_g), make(bias_g)};
}

Tensor fill(const Tensor& out, const Tensor& values) { return out.defined() ? out.copy_(values) : out; }

template <class Passes>
Results compute(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
                const OptionalTensor& weight, bool input_g, bool weight_g, bool bias_g) {
  const auto [a, b, c, d] = outputs(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g);
  const auto [sum_dy, sum_dy_xmu] = Passes::sums(input, grad_out, per_channel(mean));
  return {fill(a, sum_dy), fill(b, sum_dy_xmu), fill(c, sum_dy_xmu * per_channel(invstd)), fill(d, sum_dy)};
}

Results cuda(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
             const OptionalTensor& weight, bool input_g, bool weight_g, bool bias_g) {
  if (input.numel() == 0) {
    return compute<PlainPasses>(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g);
  }
  const auto [a, b, c, d] = outputs(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g);
  const auto [sum_dy, sum_dy_xmu, dweight, dbias] = at::batch_norm_backward_reduce(
      cuda_activations(grad_out, input), cuda_activations(input, input), cuda_vector(mean, input),
      cuda_vector(invstd, input), cuda_vector(weight, input, 1), input_g, weight_g, bias_g);
  return {fill(a, sum_dy), fill(b, sum_dy_xmu), fill(c, dweight), fill(d, dbias)};
}

const bool registered =
    Operator(
        "_npu_aten::batch_norm_backward_reduce(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, "
        "Tensor? weight, bool input_g, bool weight_g, bool bias_g) -> (Tensor, Tensor, Tensor, Tensor)")
        .shapes<outputs>()
        .plain<compute<PlainPasses>>()
        .cpu<compute<TunedPasses>>()
        .cuda<cuda>()
        .done();

}  // namespace reduce

// With N = sum(count):  dx = (dy - sum_dy / N - (x - mean) * invstd^2 * sum_dy_xmu / N) * invstd * weight
namespace elemt {

constexpr const char* kOp = "batch_norm_backward_elemt";

Tensor output(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
              const OptionalTensor& weight, const Tensor& sum_dy, const Tensor& sum_dy_xmu, const Tensor& count) {
  check_common(kOp, grad_out, input, mean, invstd, weight);
  check_per_channel(kOp, "sum_dy", sum_dy, input);
  check_per_channel(kOp, "sum_dy_xmu", sum_dy_xmu, input);
  check_counts(kOp, count);
  return new_activations(input);
}

template <class Passes>
Tensor compute(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
               const OptionalTensor& weight, const Tensor& sum_dy, const Tensor& sum_dy_xmu, const Tensor& count) {
  Tensor dx = output(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count);
  if (input.numel() > 0) {
    const Tensor inverse = per_channel(invstd);
    const Tensor dy_scale = inverse * per_channel_or(weight, 1, input);
    const Tensor share = dy_scale / -total_count(kOp, count);
    const Tensor x_scale = per_channel(sum_dy_xmu) * inverse.square() * share;
    Passes::affine(input, grad_out, at::stack({per_channel(mean), x_scale, per_channel(sum_dy) * share, dy_scale}), dx);
  }
  return dx;
}

// PyTorch's kernel counts in int32, so it is given the sums of one element.
Tensor cuda(const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
            const OptionalTensor& weight, const Tensor& sum_dy, const Tensor& sum_dy_xmu, const Tensor& count) {
  if (Tensor dx = output(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count); dx.numel() == 0) {
    return dx;
  }
  const double total = total_count(kOp, count);
  return at::batch_norm_backward_elemt(cuda_activations(grad_out, input), cuda_activations(input, input),
                                       cuda_vector(mean, input), cuda_vector(invstd, input),
                                       cuda_vector(weight, input, 1), cuda_vector(sum_dy, input) / total,
                                       cuda_vector(sum_dy_xmu, input) / total, input.new_ones({1}, at::kInt));
}

const bool registered =
    Operator(
        "_npu_aten::batch_norm_backward_elemt(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, "
        "Tensor? weight, Tensor sum_dy, Tensor sum_dy_xmu, Tensor count) -> Tensor")
        .shapes<output>()
        .plain<compute<PlainPasses>>()
        .cpu<compute<TunedPasses>>()
        .cuda<cuda>()
        .done();

}  // namespace elemt

}  // namespace
}  // namespace torch_npu::ops::this_file

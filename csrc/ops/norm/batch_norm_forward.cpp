// One rank's part of SyncBatchNorm's forward pass: its statistics, and normalising by the merged ones.
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/batch_norm_stats.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "ops/norm/channels.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

std::tuple<Tensor, Tensor> two_statistics(const char* op, const Tensor& input) {
  check_activations(op, input);
  return {new_per_channel(input, compute_dtype(input)), new_per_channel(input, compute_dtype(input))};
}

// The mean, and invstd = (biased variance + eps)^-1/2. With no elements, the mean and variance are 0.
namespace stats {

std::tuple<Tensor, Tensor> outputs(const Tensor& input, double /*eps*/) {
  return two_statistics("batch_norm_stats", input);
}

template <class Passes>
std::tuple<Tensor, Tensor> compute(const Tensor& input, double eps) {
  auto [mean, invstd] = outputs(input, eps);
  if (input.numel() == 0) {
    return {mean.zero_(), invstd.fill_(eps).rsqrt_()};
  }
  // Summing distances from each channel's first value keeps a large mean from swamping the variance.
  const int64_t count = input.numel() / input.size(1);
  Tensor origin = per_channel(input.as_strided({input.size(1)}, {input.stride(1)})).nan_to_num(0, 0, 0);
  if (input.scalar_type() == at::kDouble) {
    // The sums have no wider type here to absorb a first value that is an outlier, so the mean takes its place.
    origin = (origin + std::get<0>(Passes::sums(input, {}, origin)) / count).nan_to_num(0, 0, 0);
  }
  const auto [sum, squares] = Passes::sums(input, {}, origin);
  const Tensor offset = sum / count;
  return {mean.copy_(origin + offset), invstd.copy_(((squares / count - offset.square()).clamp_min(0) + eps).rsqrt())};
}

// Without eps, PyTorch's kernel gives a constant channel an invstd of 0.
std::tuple<Tensor, Tensor> cuda(const Tensor& input, double eps) {
  check_activations("batch_norm_stats", input);
  return input.numel() == 0 || eps == 0 ? compute<PlainPasses>(input, eps)
                                        : at::batch_norm_stats(cuda_activations(input, input), eps);
}

const bool registered = Operator("_npu_aten::batch_norm_stats(Tensor input, float eps) -> (Tensor, Tensor)")
                            .shapes<outputs>()
                            .plain<compute<PlainPasses>>()
                            .cpu<compute<TunedPasses>>()
                            .cuda<cuda>()
                            .done();

}  // namespace stats

// sum(x) and sum(x^2). eps is part of the schema, but plays no part in them.
namespace reduce {

std::tuple<Tensor, Tensor> outputs(const Tensor& input, double /*eps*/) {
  return two_statistics("batch_norm_reduce", input);
}

template <class Passes>
std::tuple<Tensor, Tensor> compute(const Tensor& input, double eps) {
  auto [sum, squares] = outputs(input, eps);
  const auto [first, second] = Passes::sums(input, {}, at::zeros_like(sum));
  return {sum.copy_(first), squares.copy_(second)};
}

const bool registered = Operator("npu::batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)")
                            .shapes<outputs>()
                            .plain<compute<PlainPasses>>()
                            .cpu<compute<TunedPasses>>()
                            .done();

}  // namespace reduce

// (x - mean) * invstd * weight + bias. eps is already in invstd.
namespace elemt {

Tensor output(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& mean,
              const Tensor& invstd, double /*eps*/) {
  const char* op = "batch_norm_elemt";
  check_activations(op, input);
  check_per_channel(op, "weight", weight, input);
  check_per_channel(op, "bias", bias, input);
  check_per_channel(op, "mean", mean, input);
  check_per_channel(op, "invstd", invstd, input);
  return new_activations(input);
}

template <class Passes>
Tensor compute(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& mean,
               const Tensor& invstd, double eps) {
  Tensor y = output(input, weight, bias, mean, invstd, eps);
  const Tensor scale = per_channel(invstd) * per_channel_or(weight, 1, input);
  const Tensor coefficients =
      at::stack({per_channel(mean), scale, per_channel_or(bias, 0, input), at::zeros_like(scale)});
  Passes::affine(input, {}, coefficients, y);
  return y;
}

Tensor cuda(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& mean,
            const Tensor& invstd, double eps) {
  Tensor y = output(input, weight, bias, mean, invstd, eps);
  return y.numel() == 0 ? y
                        : at::batch_norm_elemt_out(y, cuda_activations(input, input), cuda_vector(weight, input, 1),
                                                   cuda_vector(bias, input), cuda_vector(mean, input),
                                                   cuda_vector(invstd, input), eps);
}

const bool registered = Operator(
                            "_npu_aten::batch_norm_elemt(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, "
                            "Tensor invstd, float eps) -> Tensor")
                            .shapes<output>()
                            .plain<compute<PlainPasses>>()
                            .cpu<compute<TunedPasses>>()
                            .cuda<cuda>()
                            .done();

}  // namespace elemt

}  // namespace
}  // namespace torch_npu::ops::this_file

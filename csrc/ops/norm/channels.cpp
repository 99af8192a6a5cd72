#include "ops/norm/channels.h"

#include "kernels/batch_norm.h"

namespace torch_npu::ops {
namespace {

// [batch, channels, plane]
Tensor as_planes(const Tensor& x) { return x.dim() == 2 ? x.unsqueeze(2) : x.flatten(2); }

// A [channels] vector shaped to broadcast against `x`.
Tensor along_channels(const Tensor& values, const Tensor& x) {
  c10::SymDimVector shape(x.dim() - 1, 1);
  shape[0] = x.sym_size(1);
  return values.view_symint(shape);
}

// The kernels' view of x and dy: both dense in x's memory format.
struct Activations {
  Activations(kernels::Dtype dtype, const Tensor& input, const Tensor& grad)
      : x(input.contiguous(input.suggest_memory_format())),
        dy(grad.defined() ? grad.contiguous(input.suggest_memory_format()) : Tensor()) {
    const int64_t per_channel = x.numel() / x.size(1);
    const int64_t batch = x.is_contiguous() ? x.size(0) : per_channel;
    shape = {dtype, batch, x.size(1), per_channel / batch};
  }

  const void* dy_data() const { return dy.defined() ? dy.const_data_ptr() : nullptr; }

  Tensor x;
  Tensor dy;
  kernels::ChannelShape shape{};
};

}  // namespace

std::tuple<Tensor, Tensor> PlainPasses::sums(const Tensor& x, const Tensor& dy, const Tensor& shift) {
  const Tensor d = as_planes(x.to(at::kDouble) - along_channels(shift.to(at::kDouble), x));
  const Tensor u = dy.defined() ? as_planes(dy).to(at::kDouble) : d;
  return {u.sum(c10::IntArrayRef{0, 2}), (u * d).sum(c10::IntArrayRef{0, 2})};
}

void PlainPasses::affine(const Tensor& x, const Tensor& dy, const Tensor& coefficients, const Tensor& y) {
  const auto k = [&](int64_t row) { return along_channels(coefficients.select(0, row).to(compute_dtype(x)), x); };
  const Tensor result = (widen(x) - k(0)) * k(1) + k(2);
  y.copy_(dy.defined() ? result + widen(dy) * k(3) : result);
}

std::tuple<Tensor, Tensor> TunedPasses::sums(const Tensor& x, const Tensor& dy, const Tensor& shift) {
  const auto dtype = kernel_dtype(x);
  if (!dtype || x.numel() == 0) {
    return PlainPasses::sums(x, dy, shift);
  }
  const Activations in(*dtype, x, dy);
  const Tensor centre = shift.to(at::kFloat).contiguous();
  const Tensor first = new_per_channel(x, at::kDouble);
  const Tensor second = new_per_channel(x, at::kDouble);
  kernels::launch(kernels::ChannelSums{in.shape, in.x.const_data_ptr(), in.dy_data(), centre.const_data_ptr<float>(),
                                       first.mutable_data_ptr<double>(), second.mutable_data_ptr<double>()});
  return {first, second};
}

void TunedPasses::affine(const Tensor& x, const Tensor& dy, const Tensor& coefficients, const Tensor& y) {
  const auto dtype = kernel_dtype(x);
  if (!dtype || x.numel() == 0) {
    return PlainPasses::affine(x, dy, coefficients, y);
  }
  const Activations in(*dtype, x, dy);
  const Tensor k = coefficients.to(at::kFloat).contiguous();
  kernels::launch(kernels::ChannelAffine{in.shape, in.x.const_data_ptr(), in.dy_data(), k.const_data_ptr<float>(),
                                         y.mutable_data_ptr()});
}

void check_activations(const char* op, const Tensor& input) {
  check_floating(op, "input", input);
  TORCH_CHECK(input.dim() >= 2, op, ": expected input to have at least 2 dimensions, but got shape ",
              input.sym_sizes());
}

void check_per_channel(const char* op, const char* name, const OptionalTensor& tensor, const Tensor& input) {
  if (tensor.has_value() && tensor->defined()) {
    check_floating(op, name, *tensor);
    TORCH_CHECK(tensor->sym_numel() == input.sym_size(1), op, ": expected ", name, " to have one value for each of ",
                input.sym_size(1), " channels, but got shape ", tensor->sym_sizes());
  }
}

void check_counts(const char* op, const Tensor& counts) {
  TORCH_CHECK(!counts.is_complex() && counts.scalar_type() != at::kBool, op,
              ": expected counts to be integers or floats, but got ", counts.scalar_type());
}

double total_count(const char* op, const Tensor& counts) {
  const Tensor values = counts.to(at::kCPU, at::kDouble).contiguous();
  double total = 0;
  for (const double count : c10::ArrayRef(values.const_data_ptr<double>(), values.numel())) {
    TORCH_CHECK(count >= 0 && std::isfinite(count), op, ": expected finite counts of at least 0, but got ", count);
    total += count;
  }
  TORCH_CHECK(total > 0, op, ": expected a positive total count, but got 0");
  return total;
}

}  // namespace torch_npu::ops

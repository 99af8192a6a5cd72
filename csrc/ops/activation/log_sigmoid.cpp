// log(sigmoid(x)). As on the chip the buffer is empty, and the backward pass works from the input alone.
#include "kernels/log_sigmoid.h"

#include <ATen/ops/log_sigmoid_backward.h>
#include <ATen/ops/log_sigmoid_forward.h>

#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

namespace forward {

std::tuple<Tensor, Tensor> outputs(const Tensor& self) {
  check_floating("log_sigmoid_forward", "self", self);
  return {new_output(self, self.sym_sizes()), new_output(self, {0})};
}

std::tuple<Tensor, Tensor> plain(const Tensor& self) {
  auto [y, buffer] = outputs(self);
  const Tensor x = widen(self);
  return {y.copy_(x.clamp_max(0) - x.abs().neg().exp().log1p()), buffer};
}

std::tuple<Tensor, Tensor> tuned(const Tensor& self) {
  const auto dtype = kernel_dtype(self);
  if (!dtype) {
    return plain(self);
  }
  auto [y, buffer] = outputs(self);
  const Tensor x = self.contiguous();
  kernels::launch(kernels::LogSigmoid{*dtype, x.numel(), x.const_data_ptr(), y.mutable_data_ptr()});
  return {y, buffer};
}

std::tuple<Tensor, Tensor> cuda(const Tensor& self) {
  check_floating("log_sigmoid_forward", "self", self);
  return {std::get<0>(at::log_sigmoid_forward(self.contiguous())), new_output(self, {0})};
}

const bool registered = Operator("_npu_aten::log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)")
                            .shapes<outputs>()
                            .plain<plain>()
                            .cpu<tuned>()
                            .cuda<cuda>()
                            .done();

}  // namespace forward

namespace backward {

Tensor output(const Tensor& grad_output, const Tensor& self, const Tensor& /*buffer*/) {
  check_floating("log_sigmoid_backward", "self", self);
  check_gradient("log_sigmoid_backward", "grad_output", grad_output, self);
  return new_output(self, self.sym_sizes());
}

// dy * sigmoid(-x), through exp(-|x|) so that the tail keeps its relative accuracy.
Tensor plain(const Tensor& grad_output, const Tensor& self, const Tensor& buffer) {
  const Tensor dx = output(grad_output, self, buffer);
  const Tensor e = widen(self).abs().neg().exp();
  return dx.copy_(widen(grad_output) * (e.masked_fill(self < 0, 1) / (e + 1)));
}

Tensor tuned(const Tensor& grad_output, const Tensor& self, const Tensor& buffer) {
  const auto dtype = kernel_dtype(self);
  if (!dtype) {
    return plain(grad_output, self, buffer);
  }
  Tensor dx = output(grad_output, self, buffer);
  const Tensor dy = grad_output.contiguous();
  const Tensor x = self.contiguous();
  kernels::launch(
      kernels::LogSigmoidBackward{*dtype, x.numel(), dy.const_data_ptr(), x.const_data_ptr(), dx.mutable_data_ptr()});
  return dx;
}

Tensor cuda(const Tensor& grad_output, const Tensor& self, const Tensor& buffer) {
  Tensor dx = output(grad_output, self, buffer);
  return at::log_sigmoid_backward_out(dx, grad_output, self, buffer);
}

const bool registered =
    Operator("_npu_aten::log_sigmoid_backward(Tensor grad_output, Tensor self, Tensor buffer) -> Tensor")
        .shapes<output>()
        .plain<plain>()
        .cpu<tuned>()
        .cuda<cuda>()
        .done();

}  // namespace backward

}  // namespace
}  // namespace torch_npu::ops::this_file

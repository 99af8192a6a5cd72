// The gated GELU. x is halved along dim into a value and a gate, which is the right half unless activate_left:
//   gelu = GELU(gate),  y = value * gelu
// approximate is 0 for the erf form and 1 for the tanh form.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops {
namespace {

// Checks the arguments, and returns the shape of a half.
c10::SymDimVector half_shape(const char* op, const Tensor& self, int64_t dim, int64_t approximate) {
  check_floating(op, "self", self);
  TORCH_CHECK(approximate == 0 || approximate == 1, op, ": expected approximate to be 0 (erf) or 1 (tanh), but got ",
              approximate);
  TORCH_CHECK(dim >= -self.dim() && dim < self.dim(), op, ": expected dim to be a dimension of shape ",
              self.sym_sizes(), ", but got ", dim);
  TORCH_CHECK(self.sym_size(dim) % 2 == 0, op, ": expected dimension ", dim, " to be divisible by 2, but got shape ",
              self.sym_sizes());
  c10::SymDimVector shape(self.sym_sizes());
  shape[c10::maybe_wrap_dim(dim, self.dim())] /= 2;
  return shape;
}

std::pair<Tensor, Tensor> value_and_gate(const Tensor& self, int64_t dim, bool activate_left) {
  const std::vector<Tensor> halves = widen(self).tensor_split(2, dim);
  return {halves[activate_left ? 1 : 0], halves[activate_left ? 0 : 1]};
}

const char* gelu_form(int64_t approximate) { return approximate == 1 ? "tanh" : "none"; }

namespace backward {

constexpr const char* kOp = "npu_geglu_grad";

Tensor output(const Tensor& grad_output, const Tensor& self, const Tensor& gelu, int64_t dim, int64_t approximate,
              bool /*activate_left*/) {
  check_shape(kOp, "gelu", gelu, half_shape(kOp, self, dim, approximate));
  TORCH_CHECK(gelu.scalar_type() == self.scalar_type(), kOp, ": expected gelu to be ", self.scalar_type(), ", but got ",
              gelu.scalar_type());
  check_gradient(kOp, "grad_output", grad_output, gelu);
  return new_output(self, self.sym_sizes());
}

Tensor plain(const Tensor& grad_output, const Tensor& self, const Tensor& gelu, int64_t dim, int64_t approximate,
             bool activate_left) {
  const Tensor dx = output(grad_output, self, gelu, dim, approximate, activate_left);
  const auto [value, gate] = value_and_gate(self, dim, activate_left);
  const Tensor dy = widen(grad_output);
  const Tensor dvalue = dy * widen(gelu);
  const Tensor dgate = at::gelu_backward(dy * value, gate, gelu_form(approximate));
  return dx.copy_(activate_left ? at::cat({dgate, dvalue}, dim) : at::cat({dvalue, dgate}, dim));
}

const bool registered = Operator(
                            "npu::npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, "
                            "int approximate=1, bool activate_left=False) -> Tensor")
                            .shapes<output>()
                            .plain<plain>()
                            .done({.arguments = {0, 1, 2}});

}  // namespace backward

namespace forward {

std::tuple<Tensor, Tensor> outputs(const Tensor& self, int64_t dim, int64_t approximate, bool /*activate_left*/) {
  const c10::SymDimVector shape = half_shape("npu_geglu", self, dim, approximate);
  return {new_output(self, shape), new_output(self, shape)};
}

std::tuple<Tensor, Tensor> plain(const Tensor& self, int64_t dim, int64_t approximate, bool activate_left) {
  const auto [y, gelu] = outputs(self, dim, approximate, activate_left);
  const auto [value, gate] = value_and_gate(self, dim, activate_left);
  const Tensor activated = at::gelu(gate, gelu_form(approximate));
  return {y.copy_(value * activated), gelu.copy_(activated)};
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward::plain)>("npu::npu_geglu_grad");
  const std::vector<c10::IValue>& arguments = saved.arguments;
  return {op.call(saved.grads[0], arguments[0].toTensor(), saved.results[1], arguments[1].toInt(), arguments[2].toInt(),
                  arguments[3].toBool())};
}

const bool registered =
    Operator("npu::npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .done({.arguments = {0}, .formula = gradient, .saved_results = {1}});

}  // namespace forward

}  // namespace
}  // namespace torch_npu::ops

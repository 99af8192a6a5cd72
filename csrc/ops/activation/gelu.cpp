// GELU in its erf, tanh and fast forms. kernels/activation.h has the formulas.
#include <ATen/ExpandUtils.h>

#include "ops/activation/activation.h"
#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::activation::this_file {
namespace {

// The three implementations of an operator. Each computes f(self), or grad * f'(self) if grad is defined.
using Implementation = Tensor (*)(const char* op, Activation f, const Tensor& self, const Tensor& grad);

// grad and self broadcast, and their dtypes are promoted.
Tensor output(const char* op, Activation /*f*/, const Tensor& self, const Tensor& grad) {
  check_floating(op, "the input", self);
  if (!grad.defined()) {
    return new_output(self, self.sym_sizes());
  }
  check_floating(op, "the gradient", grad);
  for (int64_t dim = -std::min(grad.dim(), self.dim()); dim < 0; ++dim) {
    TORCH_CHECK(grad.sym_size(dim) == self.sym_size(dim) || grad.sym_size(dim) == 1 || self.sym_size(dim) == 1, op,
                ": expected the gradient to broadcast with shape ", self.sym_sizes(), ", but got ", grad.sym_sizes());
  }
  const c10::SymDimVector shape = at::infer_size_symdimvector(grad.sym_sizes(), self.sym_sizes());
  check_output_size(op, shape);
  return new_output(self, shape, c10::promoteTypes(grad.scalar_type(), self.scalar_type()));
}

Tensor plain(const char* op, Activation f, const Tensor& self, const Tensor& grad) {
  const Tensor out = output(op, f, self, grad);
  const auto operand = [&](const Tensor& tensor) { return tensor.to(compute_dtype(out)).expand_as(out); };
  return out.copy_(grad.defined() ? activate_backward(f, operand(grad), operand(self)) : activate(f, operand(self)));
}

Tensor tuned(const char* op, Activation f, const Tensor& self, const Tensor& grad) {
  const auto dtype = kernel_dtype(self);
  if (!dtype || (grad.defined() && (grad.sizes() != self.sizes() || grad.scalar_type() != self.scalar_type()))) {
    return plain(op, f, self, grad);
  }
  Tensor out = output(op, f, self, grad);
  const Tensor x = self.contiguous();
  const Tensor dy = grad.defined() ? grad.contiguous() : grad;
  Launcher(x).launch(kernels::Activate{*dtype, f, x.numel(), x.const_data_ptr(),
                                       dy.defined() ? dy.const_data_ptr() : nullptr, out.mutable_data_ptr()});
  return out;
}

namespace gelu {

template <Implementation kRun>
Tensor forward(const Tensor& self, std::string_view approximate) {
  return kRun("npu_gelu", parse_gelu("npu_gelu", approximate), self, Tensor());
}

template <Implementation kRun>
Tensor backward(const Tensor& grad_output, const Tensor& self, std::string_view approximate) {
  return kRun("npu_gelu_backward", parse_gelu("npu_gelu_backward", approximate), self, grad_output);
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward<plain>)>("npu::npu_gelu_backward");
  return {op.call(saved.grads[0], saved.arguments[0].toTensor(), saved.arguments[1].toStringView())};
}

const bool registered = Operator("npu::npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
                            .shapes<forward<output>>()
                            .plain<forward<plain>>()
                            .cpu<forward<tuned>>()
                            .cuda<on_gpu<forward<tuned>>>()
                            .done({.arguments = {0}, .formula = gradient});

const bool registered_backward =
    Operator("npu::npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
        .shapes<backward<output>>()
        .plain<backward<plain>>()
        .cpu<backward<tuned>>()
        .cuda<on_gpu<backward<tuned>>>()
        .done({.arguments = {0, 1}});

}  // namespace gelu

namespace fast_gelu {

template <Implementation kRun>
Tensor forward(const Tensor& self) {
  return kRun("npu_fast_gelu", Activation::kFastGelu, self, Tensor());
}

template <Implementation kRun>
Tensor backward(const Tensor& grad, const Tensor& self) {
  check_gradient("npu_fast_gelu_backward", "grad", grad, self);
  return kRun("npu_fast_gelu_backward", Activation::kFastGelu, self, grad);
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward<plain>)>("npu::npu_fast_gelu_backward");
  return {op.call(saved.grads[0], saved.arguments[0].toTensor())};
}

bool register_as(const std::string& name) {
  return Operator(name + "(Tensor self) -> Tensor")
      .shapes<forward<output>>()
      .plain<forward<plain>>()
      .cpu<forward<tuned>>()
      .cuda<on_gpu<forward<tuned>>>()
      .done({.arguments = {0}, .formula = gradient});
}

const bool registered = register_as("npu::npu_fast_gelu") && register_as("npu::fast_gelu");

const bool registered_backward = Operator("npu::npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
                                     .shapes<backward<output>>()
                                     .plain<backward<plain>>()
                                     .cpu<backward<tuned>>()
                                     .cuda<on_gpu<backward<tuned>>>()
                                     .done({.arguments = {0, 1}});

}  // namespace fast_gelu

}  // namespace
}  // namespace torch_npu::ops::activation::this_file

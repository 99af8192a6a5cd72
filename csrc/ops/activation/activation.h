// The plain definitions of the activations, on tensors that are already widened.
#pragma once

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "kernels/activation.h"
#include "ops/choice.h"
#include "ops/common.h"

namespace torch_npu::ops::activation {

using kernels::Activation;

inline bool is_gelu(Activation f) { return f == Activation::kGelu || f == Activation::kGeluTanh; }
inline const char* gelu_form(Activation f) { return f == Activation::kGelu ? "none" : "tanh"; }
inline double sigmoid_scale(Activation f) { return f == Activation::kFastGelu ? 1.702 : 1.0; }

inline Tensor activate(Activation f, const Tensor& x) {
  return is_gelu(f) ? at::gelu(x, gelu_form(f)) : x * (x * sigmoid_scale(f)).sigmoid();
}

// dy * f'(x)
inline Tensor activate_backward(Activation f, const Tensor& dy, const Tensor& x) {
  if (is_gelu(f)) {
    return at::gelu_backward(dy, x, gelu_form(f));
  }
  const Tensor u = x * sigmoid_scale(f);
  return dy * u.sigmoid() * (1 + u * (-u).sigmoid());
}

inline Activation parse_gelu(const char* op, std::string_view approximate) {
  return parse_choice(op, "approximate", approximate, {"none", "tanh"}) == 0 ? Activation::kGelu
                                                                             : Activation::kGeluTanh;
}

}  // namespace torch_npu::ops::activation

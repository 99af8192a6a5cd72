// For an operator whose backward pass needs fewer tensors after some calls than after others.
#pragma once

#include <string>

#include "ops/gradient.h"

namespace torch_npu::ops {

// Given the arguments of a call. The result must outlive every graph.
using GradientChoice = const Gradient& (*)(c10::ArrayRef<c10::IValue> arguments);

torch::CppFunction autograd_kernel(GradientChoice choose);

// Completes an Operator, in place of done().
bool register_gradient(const std::string& name, GradientChoice choose);

}  // namespace torch_npu::ops

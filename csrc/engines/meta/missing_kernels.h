// Shapes of the operators that PyTorch has no meta kernel for. They are not registered, so that the meta device stays
// as PyTorch has it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_npu::meta {

// The results for meta `arguments`, whose out= tensors are resized. Nothing unless the operator is one of those.
std::optional<torch::jit::Stack> run_missing_kernel(const c10::OperatorHandle& op, const torch::jit::Stack& arguments);

}  // namespace torch_npu::meta

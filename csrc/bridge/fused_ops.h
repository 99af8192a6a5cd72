// Composite operators for which some engines have one kernel: those on lists of tensors, such as an optimizer's
// `_foreach_add_`, and RMSNorm.
#pragma once

#include "bridge/plan.h"

namespace torch_npu {

// Does nothing for other operators, nor in a build of PyTorch that has no such kernel.
void register_if_fused(const c10::OperatorHandle& op);

// Whether the running engine has a kernel for the operator, and it suits the arguments on `stack`.
bool can_run_fused(const c10::OperatorHandle& op, const Plan& plan, const torch::jit::Stack& stack);

}  // namespace torch_npu

// The one path that operators take:
//   npu tensors -> observers -> dense aliases on the engine -> our kernel, else PyTorch's -> results adopted as npu
#pragma once

#include "bridge/plan.h"

namespace torch_npu {

// Replaces the arguments of `op` on `stack` by its results.
void run_on_engine(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack);

}  // namespace torch_npu

// Sending operators on compound tensors across the bridge.
#pragma once

#include "bridge/compound/kind.h"
#include "bridge/plan.h"

namespace torch_npu {

// The plan that runs the engine's own kernel of `op` for `kind`.
Plan plan_for(const c10::OperatorHandle& op, const Kind& kind);

// run_on_engine, after checking the bounds of the arguments' parts.
void run_compound_on_engine(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack);

}  // namespace torch_npu

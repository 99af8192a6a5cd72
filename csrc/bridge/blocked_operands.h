// Operators that read a private format in place, where the bridge would otherwise unpack it for each call.
#pragma once

#include "bridge/plan.h"

namespace torch_npu {

// Where the right matrix is among the arguments of a matrix product. Nothing for other operators.
std::optional<size_t> find_right_matrix(const c10::FunctionSchema& schema);

struct BlockedProduct {
  c10::OperatorHandle op;
  Plan plan;
};

// If that matrix is a whole FRACTAL_NZ one or its transpose, turns the arguments on `stack` into those of the operator
// that reads it as stored, and returns that operator. Otherwise null.
const BlockedProduct* as_blocked_product(const c10::OperatorHandle& op, size_t right_matrix, torch::jit::Stack& stack);

}  // namespace torch_npu

// The dtypes that npu_grouped_matmul takes, and its products with integer weights.
#pragma once

#include "ops/matmul/grouped_problem.h"

namespace torch_npu::ops {

// The dtypes of x and of the weights choose the mode, and the mode decides which other arguments may be given.
void check_grouped_dtypes(const GroupedProblem& problem, at::ScalarType output);

void multiply_quantized(Path path, const Group& group);

}  // namespace torch_npu::ops

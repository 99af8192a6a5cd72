// Calls that the CPU engine takes and CUDA does not, such as a histogram or a product of integers.
#pragma once

#include "runtime/engine.h"

namespace torch_npu::cuda {

// Runs the call on the GPU if PyTorch can, and else, with a warning, on copies in host memory.
void run_with_fallback(const EngineCall& call);

}  // namespace torch_npu::cuda

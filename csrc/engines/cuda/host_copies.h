// Copies between the host and a GPU.
#pragma once

#include "runtime/engine.h"

namespace torch_npu::cuda {

// Before aten::copy_. CUDA's non-blocking copy returns early in more cases than the chip's, on which programs rely.
void prepare_copy(const EngineCall& call);

}  // namespace torch_npu::cuda

#pragma once

#include "runtime/engine.h"

namespace torch_npu {

// Keeps npu memory on the host and runs PyTorch's CPU kernels. Call once: it wraps the process's CPU allocator.
Engine* make_cpu_engine();

}  // namespace torch_npu

#pragma once

namespace torch_npu::kernels {

// Whether this build has the CUDA engine.
bool has_cuda_kernels();

}  // namespace torch_npu::kernels

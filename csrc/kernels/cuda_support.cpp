#include "kernels/cuda_support.h"

namespace torch_npu::kernels {

bool has_cuda_kernels() {
#ifdef NPU_CUDA
  return true;
#else
  return false;
#endif
}

}  // namespace torch_npu::kernels

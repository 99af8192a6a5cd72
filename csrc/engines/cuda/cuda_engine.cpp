#include "engines/engines.h"

namespace torch_npu {

Engine* make_cuda_engine() {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "TORCH_NPU_ENGINE: the cuda engine is not implemented");
}

}  // namespace torch_npu

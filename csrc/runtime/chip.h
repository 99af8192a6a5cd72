// The Ascend chip that the device presents itself as.
#pragma once

#include <cstdint>

namespace torch_npu {

struct Chip {
  const char* name;
  int soc_version;
  int64_t memory_bytes;
  int cube_cores;
  int vector_cores;
  int64_t l2_bytes;
  bool allows_internal_format;  // the default of torch.npu.config.allow_internal_format
};

// The profile named by TORCH_NPU_CHIP, read at the first call that succeeds.
const Chip& chip();

}  // namespace torch_npu

// torch.npu.set_sync_debug_mode: reports the operators for which the host would have to wait for a chip.
#pragma once

#include <cstdint>

namespace torch_npu {

// 0 is silent, 1 warns and 2 raises.
void set_sync_debug_mode(int64_t mode);
int64_t sync_debug_mode();

}  // namespace torch_npu

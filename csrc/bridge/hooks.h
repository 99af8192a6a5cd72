#pragma once

namespace torch_npu {

// Gives PyTorch the device's hooks, storages and allocators. Reads no setting, so it cannot fail on one.
void register_hooks();

}  // namespace torch_npu

#pragma once

namespace torch_npu {

// Gives PyTorch the device's hooks and storages. Reads no setting, so it cannot fail on one.
void register_hooks();

// Reads the settings and starts the engine. PyTorch calls this before the first use of the device.
void initialize_device();

}  // namespace torch_npu

// How many npu devices exist, and which is current.
#pragma once

#include <c10/core/Device.h>

namespace torch_npu {

constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kMaxDevices = 64;

// Follows the environment until the count is fixed: scripts set ASCEND_RT_VISIBLE_DEVICES after their imports.
c10::DeviceIndex device_count();

// The count for the rest of the process. The first use of a device fixes it, and so does autograd, which starts
// one thread per device exactly once.
c10::DeviceIndex fixed_device_count();

// `index` checked against the device count; -1 stands for the current device.
c10::DeviceIndex resolve_device(int64_t index);

c10::DeviceIndex current_device() noexcept;
void set_current_device(c10::DeviceIndex resolved) noexcept;

}  // namespace torch_npu

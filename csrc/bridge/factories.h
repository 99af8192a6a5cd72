#pragma once

#include <ATen/core/Tensor.h>

#include "formats/format.h"

namespace torch_npu {

// Checks the options of a factory, and returns the device that they name.
c10::DeviceIndex factory_device(const char* op, std::optional<at::Layout> layout, std::optional<at::Device> device,
                                std::optional<bool> pin_memory);

// An uninitialised contiguous tensor in exactly `format`. The padding of a private format is zero.
at::Tensor empty_in_format(c10::IntArrayRef sizes, at::ScalarType dtype, c10::DeviceIndex index, Format format);

}  // namespace torch_npu

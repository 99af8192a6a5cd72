// Random generators with the chip's state: a seed and a Philox offset.
#pragma once

#include <ATen/core/Generator.h>

namespace torch_npu {

// Needs no device to exist yet, so that torch.manual_seed leaves the device count open.
const at::Generator& default_generator(c10::DeviceIndex index);

at::Generator new_generator(c10::DeviceIndex index);

// The engine generator for one operator call. Advances `generator`, which must be an npu one.
at::Generator next_engine_generator(const at::Generator& generator);

// The same as a CPU generator, for a number that the host needs.
at::Generator next_host_generator(const at::Generator& generator);

// A CPU generator whose samples are a function of `seed` and `offset` alone.
at::Generator cpu_generator(uint64_t seed, uint64_t offset);

}  // namespace torch_npu

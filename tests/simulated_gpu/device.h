// What the simulated kernels need of the simulated device.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <string>

namespace torch_npu::simulated_gpu {

// While this is set, PyTorch's CPU kernel is running, and device memory that it allocates is labelled as the host's.
inline thread_local bool disguised = false;

bool is_device_memory(const void* address);
[[noreturn]] void raise_out_of_memory(size_t bytes);

struct Use {
  const void* address;
  bool written;
};

// Logs work on a stream, and notes a race with any earlier use of the same block that the stream has not waited for.
void enqueue(const std::string& name, c10::Stream stream, c10::ArrayRef<Use> uses);

// What would have stopped a real GPU for the rest of the process.
[[noreturn]] void fail_device_assertion(const std::string& name);

// The CPU generator that stands for the next use of a CUDA one, or of the default one for an undefined argument.
at::Generator draw_from(const at::Generator& generator);

}  // namespace torch_npu::simulated_gpu

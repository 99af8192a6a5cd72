// How a task reaches its CUDA kernel. Each file of kernels/cuda specialises `cuda::run` for its tasks, whose pointers
// are then the GPU's. Those files never see PyTorch's headers.
#pragma once

#include <cstdint>

namespace torch_npu::kernels {

// What a kernel borrows from PyTorch. Its GPU is the current device.
class Gpu {
 public:
  virtual ~Gpu() = default;

  // A cudaStream_t.
  virtual void* stream() const = 0;

  // Uninitialised and aligned to 16 bytes. It serves all that is enqueued while this object lives.
  virtual void* workspace(int64_t bytes) = 0;
};

namespace cuda {

// Enqueues the work on the stream. Throws std::runtime_error if CUDA refuses it.
template <class Task>
void run(const Task& task, Gpu& gpu);

}  // namespace cuda
}  // namespace torch_npu::kernels

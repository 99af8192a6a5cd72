// The simulated GPU's memory faults when the host touches it, where the processor has protection keys.
#pragma once

namespace torch_npu::simulated_gpu {

// While one lives, its thread is a kernel and may touch device memory, and so may the workers that it hands work to.
class Launch {
 public:
  Launch();
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();
};

}  // namespace torch_npu::simulated_gpu

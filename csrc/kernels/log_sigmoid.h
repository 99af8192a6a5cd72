#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// y = log(sigmoid(x)), over `count` contiguous elements.
struct LogSigmoid {
  Dtype dtype;
  int64_t count;
  const void* x;
  void* y;
};

// dx = dy * sigmoid(-x)
struct LogSigmoidBackward {
  Dtype dtype;
  int64_t count;
  const void* dy;
  const void* x;
  void* dx;
};

}  // namespace torch_npu::kernels

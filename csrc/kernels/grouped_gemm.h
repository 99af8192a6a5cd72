#pragma once

#include "kernels/gemm.h"

namespace torch_npu::kernels {

// One product, with a batch of 1.
struct GroupGemm : Gemm {
  const float* bias;  // [n], added to each row of sums; may be null
};

// Products of one dtype and any sizes, which share the threads.
struct GroupedGemm {
  const GroupGemm* groups;
  int64_t count;   // at least 1
  bool float_out;  // outputs and addends are float, whatever the operands are
};

}  // namespace torch_npu::kernels

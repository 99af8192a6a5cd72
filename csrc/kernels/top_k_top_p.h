#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// logits and out are contiguous [rows, columns] of `dtype`.
struct TopKTopP {
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  const void* logits;
  const int64_t* k;  // [rows], each in [1, columns]; may be null
  const float* p;    // [rows], each in [0, 1]; may be null
  void* out;
};

}  // namespace torch_npu::kernels

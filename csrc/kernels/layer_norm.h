#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// The layer norm of x1 + x2. Untyped pointers are to contiguous [rows, columns] of `dtype`, and there is a row.
struct AddLayerNormInputs {
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  const void* x1;
  const void* x2;
  const float* gamma;  // [columns]
};

struct AddLayerNorm {
  AddLayerNormInputs inputs;
  const float* beta;
  float epsilon;
  void* y;
  float* mean;  // [rows]
  float* rstd;
  void* sum;
};

struct AddLayerNormBackward {
  AddLayerNormInputs inputs;
  const float* mean;
  const float* rstd;
  const void* dy;
  const void* dsum;  // may be null
  void* dx1;
  void* dx2;           // the same values
  float* dparameters;  // [2, columns]: dgamma and dbeta
};

}  // namespace torch_npu::kernels

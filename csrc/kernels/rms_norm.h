#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// x, y, dy and dx are contiguous [rows, columns] of `dtype`; gamma is [columns], of `dtype` or float.
struct RmsNormShape {
  Dtype dtype;
  bool float_gamma;
  int64_t rows;
  int64_t columns;
};

struct RmsNorm {
  RmsNormShape shape;
  float epsilon;
  const void* x;
  const void* gamma;
  void* y;
  float* rstd;  // [rows]
};

// The norm of norm.x + addend, after that has been rounded into `sum`.
struct AddRmsNorm {
  RmsNorm norm;
  const void* addend;
  void* sum;
};

struct RmsNormBackward {
  RmsNormShape shape;
  const void* dy;
  const void* x;
  const void* gamma;
  const float* rstd;
  void* dx;
  float* dgamma;  // [columns]
};

}  // namespace torch_npu::kernels

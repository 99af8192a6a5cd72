#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

struct UpsampleAxis {
  int64_t input;
  int64_t output;
  const int32_t* source;  // [output], never decreasing: the input index that each output copies
};

// Contiguous [planes, depth, height, width], not empty. Lower ranks have leading axes of 1.
struct UpsampleShape {
  Dtype dtype;
  int64_t planes;
  UpsampleAxis depth;
  UpsampleAxis height;
  UpsampleAxis width;
};

struct Upsample {
  UpsampleShape shape;
  const void* input;
  void* output;
};

// Each input sums the outputs that copied it, in a fixed order.
struct UpsampleBackward {
  UpsampleShape shape;
  const void* grad_output;
  void* grad_input;
};

}  // namespace torch_npu::kernels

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

// Either direction on a GPU, which works out the sources itself. `from` is the input, or the output's gradient.
struct UpsampleBySteps {
  struct Axis {
    int64_t input;
    int64_t output;
    float step;  // see nearest_exact_source
  };

  Dtype dtype;
  bool backward;
  int64_t planes;
  Axis depth;
  Axis height;
  Axis width;
  const void* from;
  void* to;
};

}  // namespace torch_npu::kernels

#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// What a masked element's score becomes, as on the chip.
constexpr float kMaskedScore = -10000;

// x, y and their gradients are contiguous [rows, columns] of `dtype`.
struct MaskedRows {
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  float scale;
  const int8_t* mask;        // contiguous rows of `columns` bytes; an element is masked unless its byte is 0
  const int64_t* mask_rows;  // [rows]: which of them each row takes
};

// y = softmax(mask ? kMaskedScore : x * scale)
struct MaskedSoftmax {
  MaskedRows shape;
  const void* x;
  void* y;
};

// dx = mask ? 0 : (dy - y . dy) * y * scale
struct MaskedSoftmaxBackward {
  MaskedRows shape;
  const void* dy;
  const void* y;
  void* dx;
};

}  // namespace torch_npu::kernels

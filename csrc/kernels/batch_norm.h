// The two passes over activations that every batch-norm operator reduces to. Per-channel arithmetic is the
// operators' business.
#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// Activations are contiguous [batch, channels, plane] and not empty. Channels-last data has a plane of 1.
struct ChannelShape {
  Dtype dtype;
  int64_t batch;
  int64_t channels;
  int64_t plane;
};

// With d = x - shift, and u = dy if it is given, else d:  first = sum(u),  second = sum(u * d).
struct ChannelSums {
  ChannelShape shape;
  const void* x;
  const void* dy;
  const float* shift;  // [channels], as are the results
  double* first;
  double* second;
};

// y = (x - shift) * x_scale + offset, plus dy * dy_scale if dy is given.
struct ChannelAffine {
  ChannelShape shape;
  const void* x;
  const void* dy;
  const float* coefficients;  // [4, channels]: shift, x_scale, offset, dy_scale
  void* y;
};

}  // namespace torch_npu::kernels

#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// Dense float images, [batch, channels, height, width]. Every size is at least 1.
template <class Float>
struct Images {
  Float* data;
  bool channels_last;
  int64_t batch;
  int64_t channels;
  int64_t height;
  int64_t width;
};

// [outputs, inputs, 3, 3]. Strides may be negative.
template <class Float>
struct Filters {
  Float* data;
  int64_t output_stride;
  int64_t input_stride;
  int64_t row_stride;
  int64_t column_stride;
};

// A 3 x 3 convolution of stride 1. The padding is what makes the sizes of x and y agree.
struct Winograd {
  Images<const float> x;
  Filters<const float> weight;
  const float* bias;  // [outputs], or null
  Images<float> y;
};

struct WinogradWeightGradient {
  Images<const float> x;
  Images<const float> dy;
  Filters<float> dweight;
};

}  // namespace torch_npu::kernels

#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// Bilinear sampling and averaging are both separable, so along each axis a bin is a weighted sum of a few pixels.
struct RoiAxis {
  int64_t pixels;
  int64_t bins;
  const int64_t* first_tap;  // [boxes * bins + 1]; a bin's taps end where the next one's begin
  const int64_t* pixel;      // per tap
  const double* weight;      // per tap
};

// Features are contiguous [images, channels, y.pixels, x.pixels], and not empty.
// Pooled values are contiguous [boxes, channels, y.bins, x.bins].
struct RoiShape {
  Dtype dtype;
  int64_t images;
  int64_t channels;
  const int64_t* first_box;  // [images + 1], into `box`
  const int64_t* box;        // box numbers, grouped by image
  RoiAxis y;
  RoiAxis x;
};

struct RoiAlign {
  RoiShape shape;
  const void* features;
  void* pooled;
};

struct RoiAlignBackward {
  RoiShape shape;
  const void* grad_pooled;
  void* grad_features;
};

}  // namespace torch_npu::kernels

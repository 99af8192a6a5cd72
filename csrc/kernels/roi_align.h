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

// A GPU's threads each compute elements of the result, so going forward they need each box's image.
struct RoiAlignByBox {
  Dtype dtype;
  int64_t boxes;
  int64_t channels;
  const int64_t* image;
  RoiAxis y;
  RoiAxis x;
  const void* features;
  void* pooled;
};

struct alignas(16) BinTap {
  int64_t key;
  int32_t bin;
  float weight;
};

// List i is the taps from first[i] up to first[i + 1], sorted by key.
struct BinTapLists {
  const int64_t* first;
  const BinTap* taps;
};

// Going backward they need the taps that reach each pixel.
struct RoiAlignBackwardByPixel {
  Dtype dtype;
  int64_t images;
  int64_t channels;
  int64_t height;
  int64_t width;
  int64_t pooled_height;
  int64_t pooled_width;
  BinTapLists rows;     // one for each row of each image, whose keys are boxes
  BinTapLists columns;  // one for each box, whose keys are columns
  const void* grad_pooled;
  void* grad_features;
};

}  // namespace torch_npu::kernels

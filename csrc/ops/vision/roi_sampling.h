// Where ROIAlign samples: boxes turned into weighted pixels for each bin, on the host.
#pragma once

#include <vector>

#include "kernels/roi_align.h"
#include "ops/common.h"

namespace torch_npu::ops {

struct RoiOptions {
  double spatial_scale;
  int64_t pooled_height;
  int64_t pooled_width;
  int64_t sample_num;  // per bin and axis; 0 takes the bin's size, rounded up

  // With s = spatial_scale:   start         end            extent
  //                      0    x1 * s        x2 * s         at least 1
  //                      1    x1 * s        (x2 + 1) * s   at least 1
  //                      2    x1 * s - 0.5  x2 * s - 0.5   any
  //                      3    x1 * s - 0.5  x2 * s - 0.5   at least 1
  int64_t end_mode;
};

// The taps of all boxes along one axis, as kernels::RoiAxis describes them.
struct AxisTaps {
  int64_t pixels;
  int64_t bins;
  std::vector<int64_t> first_tap{0};
  std::vector<int64_t> pixel{};
  std::vector<double> weight{};

  kernels::RoiAxis view() const { return {pixels, bins, first_tap.data(), pixel.data(), weight.data()}; }
};

struct RoiSampling {
  // Reads `rois`, which is [boxes, 5]: image, x1, y1, x2, y2. Refuses an image that `feature_sizes` does not have,
  // and coordinates that are not finite. Boxes are measured in `precision`, float or double.
  RoiSampling(const char* op, const Tensor& rois, c10::IntArrayRef feature_sizes, const RoiOptions& options,
              at::ScalarType precision);

  std::vector<int64_t> image;  // of each box
  AxisTaps y;
  AxisTaps x;
};

// The boxes grouped by image, as kernels::RoiShape describes them.
struct BoxesByImage {
  BoxesByImage(const std::vector<int64_t>& image_of_box, int64_t images);

  std::vector<int64_t> first_box;
  std::vector<int64_t> box;
};

// The taps turned around, as kernels::RoiAlignBackwardByPixel describes them.
struct TapLists {
  std::vector<int64_t> first;
  std::vector<kernels::BinTap> taps;
};

TapLists taps_by_row(const RoiSampling& boxes, int64_t images);
TapLists taps_by_column(const RoiSampling& boxes);

}  // namespace torch_npu::ops

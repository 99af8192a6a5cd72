#include "ops/vision/roi_sampling.h"

#include <cmath>
#include <numeric>

namespace torch_npu::ops {
namespace {

// Bounds the host memory and time that the taps take. A detector's call has about a thousandth of this.
constexpr double kMaxAxisSamples = 0x1p26;

// Samples advance steadily, so a pixel that the bin already has is one of its last two taps.
void add_tap(AxisTaps& axis, int64_t pixel, double weight) {
  if (weight == 0) {
    return;
  }
  const auto taps = static_cast<int64_t>(axis.pixel.size());
  for (int64_t tap = std::max(axis.first_tap.back(), taps - 2); tap < taps; ++tap) {
    if (axis.pixel[tap] == pixel) {
      axis.weight[tap] += weight;
      return;
    }
  }
  axis.pixel.push_back(pixel);
  axis.weight.push_back(weight);
}

// Linear interpolation. Samples outside [-1, pixels] count as zero, and the others are clamped to the image.
void add_sample(AxisTaps& axis, double position, double weight) {
  if (position >= -1 && position <= static_cast<double>(axis.pixels) && axis.pixels > 0) {
    const double clamped = std::clamp(position, 0.0, static_cast<double>(axis.pixels - 1));
    const auto low = static_cast<int64_t>(clamped);
    const double fraction = clamped - static_cast<double>(low);
    add_tap(axis, low, weight * (1 - fraction));
    add_tap(axis, low + 1, weight * fraction);
  }
}

// The average of `samples` samples at the centres of equal parts of [start, start + size].
void add_bin(AxisTaps& axis, double start, double size, double samples, bool adaptive) {
  const double step = size / samples;
  double first = 0;
  double count = samples;
  // An adaptive count grows with the box, without limit, but its samples are then over half a pixel apart.
  // Only those near the image are visited.
  if (adaptive && samples > 1) {
    first = std::max(0.0, std::floor((-1 - start) / step) - 1);
    count = std::clamp(samples - first, 0.0, 2.0 * static_cast<double>(axis.pixels) + 8);
  }
  for (int64_t i = 0; static_cast<double>(i) < count; ++i) {
    add_sample(axis, start + (first + static_cast<double>(i) + 0.5) * size / samples, 1 / samples);
  }
  axis.first_tap.push_back(static_cast<int64_t>(axis.pixel.size()));
}

// False if the box has no finite size along this axis.
template <class Real>
bool add_box(AxisTaps& axis, double low, double high, const RoiOptions& options) {
  const auto scale = static_cast<Real>(options.spatial_scale);
  const Real shift = options.end_mode >= 2 ? 0.5 : 0;
  const Real start = static_cast<Real>(low) * scale - shift;
  const Real end = (static_cast<Real>(high) + static_cast<Real>(options.end_mode == 1)) * scale - shift;
  const Real extent = end - start;
  if (!std::isfinite(extent)) {
    return false;
  }
  const double size = (options.end_mode == 2 ? extent : std::max<Real>(extent, 1)) / static_cast<Real>(axis.bins);
  const bool adaptive = options.sample_num == 0;
  const double samples = adaptive ? std::max(std::ceil(size), 0.0) : static_cast<double>(options.sample_num);
  for (int64_t bin = 0; bin < axis.bins; ++bin) {
    add_bin(axis, start + static_cast<double>(bin) * size, size, samples, adaptive);
  }
  return true;
}

// Calls visit(box, bin, pixel, weight) in the order of the taps.
template <class Visit>
void for_each_tap(const AxisTaps& axis, const Visit& visit) {
  for (int64_t i = 0; i + 1 < std::ssize(axis.first_tap); ++i) {
    const int64_t box = i / axis.bins;
    const auto bin = static_cast<int32_t>(i % axis.bins);
    for (int64_t tap = axis.first_tap[i]; tap < axis.first_tap[i + 1]; ++tap) {
      visit(box, bin, axis.pixel[tap], static_cast<float>(axis.weight[tap]));
    }
  }
}

}  // namespace

RoiSampling::RoiSampling(const char* op, const Tensor& rois, c10::IntArrayRef feature_sizes, const RoiOptions& options,
                         at::ScalarType precision)
    : y{feature_sizes[2], options.pooled_height}, x{feature_sizes[3], options.pooled_width} {
  const double samples = static_cast<double>(rois.size(0)) * static_cast<double>(y.bins + x.bins) *
                         static_cast<double>(std::max<int64_t>(options.sample_num, 1));
  TORCH_CHECK(samples <= kMaxAxisSamples, op,
              ": expected boxes * (pooled height + pooled width) * sample_num to be at most 2^26, but got ", samples);
  const auto add = precision == at::kDouble ? add_box<double> : add_box<float>;
  const Tensor values = rois.detach().to(at::kCPU, at::kDouble).contiguous();
  for (int64_t k = 0; k < rois.size(0); ++k) {
    const c10::ArrayRef row(values.const_data_ptr<double>() + 5 * k, 5);
    TORCH_CHECK(row[0] >= 0 && row[0] < static_cast<double>(feature_sizes[0]), op, ": expected the batch index of box ",
                k, " to be from 0 to ", feature_sizes[0] - 1, ", but got ", row[0]);
    TORCH_CHECK(add(x, row[1], row[3], options) && add(y, row[2], row[4], options), op, ": expected box ", k,
                " to be finite when scaled by ", options.spatial_scale, ", but got ", row.slice(1));
    image.push_back(static_cast<int64_t>(row[0]));
  }
}

BoxesByImage::BoxesByImage(const std::vector<int64_t>& image_of_box, int64_t images)
    : first_box(images + 1), box(image_of_box.size()) {
  for (const int64_t image : image_of_box) {
    ++first_box[image + 1];
  }
  std::partial_sum(first_box.begin(), first_box.end(), first_box.begin());
  std::iota(box.begin(), box.end(), 0);
  std::ranges::stable_sort(box, {}, [&](int64_t k) { return image_of_box[k]; });
}

TapLists taps_by_row(const RoiSampling& boxes, int64_t images) {
  const auto list_of = [&](int64_t box, int64_t row) { return boxes.image[box] * boxes.y.pixels + row; };
  TapLists lists{std::vector<int64_t>(images * boxes.y.pixels + 1), std::vector<kernels::BinTap>(boxes.y.pixel.size())};
  for_each_tap(boxes.y, [&](int64_t box, int32_t /*bin*/, int64_t row, float /*weight*/) {
    ++lists.first[list_of(box, row) + 1];
  });
  std::partial_sum(lists.first.begin(), lists.first.end(), lists.first.begin());
  std::vector<int64_t> next = lists.first;
  for_each_tap(boxes.y, [&](int64_t box, int32_t bin, int64_t row, float weight) {
    lists.taps[next[list_of(box, row)]++] = {box, bin, weight};
  });
  return lists;
}

TapLists taps_by_column(const RoiSampling& boxes) {
  TapLists lists{std::vector<int64_t>(boxes.image.size() + 1), {}};
  lists.taps.reserve(boxes.x.pixel.size());
  for_each_tap(boxes.x, [&](int64_t /*box*/, int32_t bin, int64_t column, float weight) {
    lists.taps.push_back({column, bin, weight});
  });
  for (int64_t box = 0; box < std::ssize(boxes.image); ++box) {
    lists.first[box + 1] = boxes.x.first_tap[(box + 1) * boxes.x.bins];
    std::ranges::sort(lists.taps.begin() + lists.first[box], lists.taps.begin() + lists.first[box + 1], {},
                      [](const kernels::BinTap& tap) { return std::pair(tap.key, tap.bin); });
  }
  return lists;
}

}  // namespace torch_npu::ops
